"""The base class of sinks: the methods by which a `task` of `config.json` chooses what is recorded."""

from typing import TYPE_CHECKING

from msprobe.config.config_json.schema import Config

if TYPE_CHECKING:
    from msprobe.capture.step import PendingRecord, Rank, Step


class Sink:
    """One task, from the first step to the last. The defaults record every call's statistics, and save no tensor."""

    task_in_header: str | None = None  # the task that `dump.json` names, if it is not the config's
    records_values = True  # or else only `stack.json` and `construct.json` are filled
    needs_inputs_and_outputs = False  # whatever "data_mode" says
    keeps_few_calls = False  # if so, tensors stay on their device until saved, and an empty step is normal
    keeps_layout = False  # row sums and passes, by which runs that are laid out differently are compared
    saves_tensors = False  # `dump.json` then names their folder

    def __init__(self, config: Config) -> None:
        self.config = config  # replaced whenever the file is read again

    @staticmethod
    def choose_level(configured: str) -> str:
        return configured

    def is_done(self) -> bool:
        """Say whether the task wants no more steps."""
        return False

    def begin_step(self, number: int, rank: "Rank", environment: object) -> None:
        """Prepare for a step, before its first call."""

    def begin_call(self, step: "Step", record: "PendingRecord") -> bool:
        """Say whether to describe a call. Set `record.keep` in order to get its tensors."""
        return True

    def end_call(self, step: "Step", record: "PendingRecord") -> bool:
        """Say whether a call that has been described goes into the dump."""
        return True

    def after_writing(self, records: list["PendingRecord"]) -> None:
        """Take the records that have just gone into the dump, now with all their statistics."""

    def unused_settings(self) -> list[str]:
        """Return a warning for each setting that matched no call of this step."""
        return []

    def end_step(self, incomplete: str | None) -> None:
        """End a step. `incomplete` says why it was cut short."""

    def finish(self, rank: "Rank | None", incomplete: str | None) -> None:
        """End the run, without raising. `rank` is None if the config does not select this one."""

    def abandon(self) -> None:
        """Let go of what belongs to the parent process, in a forked child."""
