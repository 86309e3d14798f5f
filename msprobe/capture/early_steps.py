"""Taking back the steps that were counted before a training began, such as those of a first evaluation.

Until the training begins, a script looks like one for inference. Its first update is to be step 0 all the same.
"""

import contextlib
import logging
from pathlib import Path

from msprobe.capture.session import Session
from msprobe.dump.write.journal import claim_folder

log = logging.getLogger("msprobe")

FOLDER = "before_training"


class EarlySteps:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._numbers = range(0)
        self._folders: list[Path] = []
        self._is_training = False

    def count_current(self) -> None:
        """Take note of the step that is about to end."""
        if self._is_training:
            return
        number = self._session.step_number
        self._numbers = range(self._numbers.start if number == self._numbers.stop else number, number + 1)
        if self._session.step:
            self._folders.append(self._session.step.folder)

    def take_back(self) -> None:
        """Go back to the first step's number, and move what was recorded into a dump of its own."""
        self._is_training = True
        if self._session.step_number == self._numbers.stop:  # or else `set_init_step` has chosen the number
            self._session.step_number = self._numbers.start
        try:
            for folder in self._folders:
                folder.rename(claim_folder(folder.parents[1] / FOLDER, folder.relative_to(folder.parents[1]), 1)[0])
        except OSError as error:
            self._session.fail(error)
        else:
            if self._folders:
                log.info("the training begins; the steps so far have moved to %s", self._folders[0].parents[1] / FOLDER)

    def remove_emptied_folders(self) -> None:
        """Remove the folders of steps that the training did not reach. Earlier, another rank might be entering one."""
        for folder in self._folders if self._is_training else ():
            with contextlib.suppress(OSError):
                folder.parent.rmdir()
