"""`AclGraphDumper`, which imports PyTorch when the first one is made."""

from typing import Any

from msprobe.core.files.reading import PathLike, user_path


class AclGraphDumper:
    """Records a model's modules although they run in a replayed graph, on an NPU or a GPU.

        dumper = AclGraphDumper("config.json")
        dumper.start(model)  # once, before the model is compiled or captured
        ...                  # warm up, and capture
        dumper.step(dump=False)
        for batch in batches:
            graph.replay()
            dumper.step()

    It adds kernels to the graphs, which summarise the inputs and outputs of each module.
    """

    # It must have no `stop`: vllm-ascend takes a debugger that has one for a `PrecisionDebugger`.

    def __init__(self, config_path: PathLike | None = None) -> None:
        from msprobe.pytorch.record.graphs.recording import GraphRecording

        self._recording = GraphRecording(None if config_path is None else user_path(config_path).absolute())

    def start(self, model: Any) -> None:
        """Hook the model's modules. Graphs that were captured before this cannot be looked into."""
        self._recording.hook_model(model)

    def step(self, dump: bool = True) -> None:
        """Write what has run since the last call as one step. With `dump=False`, discard it and keep the number."""
        self._recording.end_step(dump)

    def close(self) -> None:
        """Remove the hooks. Graphs that have been captured keep the added kernels."""
        self._recording.close()
