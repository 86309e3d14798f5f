"""Learning each API's threshold in the first steps, from calls that are also compared with the CPU."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable

from msprobe.pytorch.free_benchmark.consistency import FIRST_PREHEAT_RATIO


class Preheat:
    def __init__(self, steps: int, most_samples: int) -> None:
        self._steps, self._most_samples = steps, most_samples
        self._step = 0
        self._usual_counts: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._samples: defaultdict[Hashable, list[tuple[float, bool]]] = defaultdict(list)
        self._thresholds: dict[Hashable, float] = {}
        self._floors: dict[Hashable, float] = {}
        self._frozen: set[Hashable] = set()

    @property
    def only_counts(self) -> bool:
        return self._step == 0

    def is_sampled(self, api: str) -> bool:
        """Count a call, and say whether it also runs on the CPU. Samples are spread evenly, and differ by step."""
        self._counts[api] += 1
        calls = self._usual_counts[api]
        if not (calls and self._step < self._steps):
            return False
        samples = min(math.ceil(calls / self._steps), self._most_samples)
        return self._counts[api] <= calls and (self._counts[api] + self._step) * samples % calls < samples

    def threshold(self, key: Hashable, floor: float) -> float:
        self._floors[key] = floor
        return self._thresholds.get(key, FIRST_PREHEAT_RATIO)

    def add(self, key: Hashable, ratio: float, agrees_with_cpu: bool) -> None:
        if math.isfinite(ratio):
            self._samples[key].append((ratio, agrees_with_cpu))

    def end_step(self) -> None:
        for key in self._samples.keys() - self._frozen:
            threshold = self._thresholds.get(key, FIRST_PREHEAT_RATIO)
            good = [ratio for ratio, agrees in self._samples[key] if agrees]
            bad = [ratio for ratio, agrees in self._samples[key] if not agrees]
            if not bad:
                threshold = 1 + (threshold - 1) * (2 if max(good) > threshold else 0.5)
            elif min(bad) > max(good, default=0):
                threshold = min(threshold, *bad)
                self._frozen.add(key)
            self._thresholds[key] = max(threshold, self._floors.get(key, 1))
        self._usual_counts = self._usual_counts or self._counts
        self._step, self._counts = self._step + 1, Counter()
        self._samples.clear()
