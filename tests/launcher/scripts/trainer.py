"""A `Trainer` script with accumulation and evaluation, which knows nothing of msprobe."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def make_trainer(callbacks=None, **arguments):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, attention_dropout=0.1, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (18, 8))]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 1}
    settings |= {"learning_rate": 1e-3, "eval_strategy": "steps", "eval_steps": 1, "logging_steps": 1}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments("checkpoints", **settings | arguments)
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=callbacks)


def results_of(trainer):
    losses = [entry[key].hex() for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
    return [*losses, sum(weight.double().sum().item() for weight in trainer.model.parameters()).hex()]


if __name__ == "__main__":
    trainer = make_trainer()
    if "faulty" in sys.argv:
        from faulty_kernels import Faulty

        Faulty("silu").__enter__()
    trainer.evaluate()
    trainer.train()
    sys.stdout.write(f"RESULT {results_of(trainer)}\n")
