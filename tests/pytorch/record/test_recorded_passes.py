"""What `layout.json` says in a single process: the model's passes, and Megatron's marks."""

import pytest
import torch
from recordings import Recording
from torch import nn
from torch.utils.checkpoint import checkpoint

IDS, MASK = torch.tensor([[3, 1, 4], [1, 5, 0]]), torch.tensor([[True, True, True], [True, True, False]])


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 4))])
        self.head.weight = self.embed.weight

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.layers[1](self.layers[0](self.embed(input_ids))))


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_pass_has_the_tokens_the_result_and_its_range_of_records(record, level):
    model = Tiny()

    def work():
        for ids in (IDS, IDS.flip(0)):
            (logits := model(ids, attention_mask=MASK)).sum().backward()
        return logits

    recording = record(work, model, level=level, task="tensor")

    first, second = recording.read("layout.json")["passes"]
    assert [first["name"], second["name"]] == ["Model.root.Tiny.forward.0", "Model.root.Tiny.forward.1"]
    call = second["record"]
    assert (second["model"], call["argument_names"]) == ("", ["input_ids"])
    assert recording.row_sums(call["input_args"][0]).tolist() == IDS.flip(0).tolist()
    assert recording.row_sums(call["input_kwargs"]["attention_mask"]).tolist() == MASK.tolist()
    assert torch.equal(recording.tensor(call["output"][0]["data_name"].removesuffix(".pt")), recording.result)
    inside = [name for name in recording.names[second["first"] : second["end"]] if name.startswith("Module.")]
    assert inside == [name for name in recording.names if name.endswith(".forward.1")]


def test_level_l1_has_the_parameters_and_no_passes(record):
    model = Tiny()

    layout = record(lambda: model(IDS), model, level="L1").read("layout.json")

    parameters = layout.pop("parameters")
    empty = {"groups": [], "layers": {}, "stages": {}, "passes": []}
    assert layout == {"version": 1, "rank": 0, "world_size": 1, "loss_scale": 1.0, **empty}
    assert parameters["embed.weight"] == parameters["head.weight"] == {"shape": [6, 4]}


def test_a_recomputation_is_no_pass(record):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    x = torch.ones(2, requires_grad=True)

    recording = record(lambda: checkpoint(model, x, use_reentrant=True).sum().backward(), model)

    assert len(recording.read("layout.json")["passes"]) == 1


def test_a_pass_that_raised_has_no_output(record):
    model = Tiny()

    def work():
        with pytest.raises(IndexError):
            model(IDS + 9)
        model(IDS)

    recording = record(work, model)

    assert ["output" in each["record"] for each in recording.read("layout.json")["passes"]] == [False, True]


def test_only_the_calls_in_the_token_range_are_passes(configure, tmp_path):
    model, debugger = Tiny(), configure(level="L0")
    debugger.start(model, token_range=[1, 2])
    for token in range(4):
        model(torch.tensor([[token]]))
    debugger.stop()

    recording = Recording(tmp_path / "dump")
    passes = recording.read("layout.json")["passes"]
    assert [recording.row_sums(each["record"]["input_args"][0]).item() for each in passes] == [1, 2]


@pytest.mark.parametrize("filters", [{"list": ["head"]}, {"data_mode": ["output"]}])
def test_a_filter_leaves_a_pass_its_tokens_and_no_files(record, filters):
    model = Tiny()

    recording = record(lambda: model(IDS), model, task="tensor", **filters)

    (only,) = recording.read("layout.json")["passes"]
    assert recording.row_sums(only["record"]["input_args"][0]).tolist() == IDS.tolist()
    assert not list(recording.folder.glob("dump_tensor_data/Model.*"))


def test_marks_are_listed_under_the_prefix_of_their_chunk(record):
    chunks = [Tiny(), Tiny()]
    for number, layer in enumerate([*chunks[0].layers, *chunks[1].layers]):
        layer.layer_number = 2 * number + 1
    chunks[1].head.layer_number = 7  # as the attention inside a layer has it
    weight, bias = chunks[1].layers[0].parameters()
    vars(weight).update(tensor_model_parallel=True, partition_dim=0, partition_stride=2, allreduce=False)
    vars(bias).update(tensor_model_parallel=False, partition_dim=-1, partition_stride=1, sequence_parallel=True)

    layout = record(lambda: chunks[1](IDS), chunks).read("layout.json")

    assert layout["layers"] == {"0.layers.0": 0, "0.layers.1": 2, "1.layers.0": 4, "1.layers.1": 6}
    marks = {"partition_dim": 0, "partition_stride": 2, "is_expert": True}
    assert layout["parameters"]["1.layers.0.0.weight"] == {"shape": [4, 4], **marks}
    assert layout["parameters"]["1.layers.0.0.bias"] == {"shape": [4], "sequence_parallel": True}
    assert [(each["name"], each["model"]) for each in layout["passes"]] == [("Model.1.root.Tiny.forward.0", "1.")]
