"""The parser of every command, whose `--help` ends in an example."""

import argparse
from typing import NoReturn

from msprobe.core.credentials import mask_text

EXAMPLES = {
    "msprobe": "demo -o out",
    "msprobe record": "--step 0-1 -o npu_dump -- python train.py",
    "msprobe compare": "npu_dump/ gpu_dump/ -o out",
    "msprobe graph_visualize": "-tp npu_dump/ -gp gpu_dump/ -o out",
    "msprobe config": "init --task tensor config.json",
    "msprobe config_check": "-c bench.zip cmp.zip -o out",
    "msprobe repro": "npu_dump/ Functional.linear.3.forward -o repro",
    "msprobe run_ut": "-api_info npu_dump/step0/rank0/dump.json -d 0 -o out",
    "msprobe multi_run_ut": "-api_info npu_dump/step0/rank0/dump.json -d 0 1 -n 8 -o out",
    "msprobe run_overflow_check": "-api_info npu_dump/step0/rank0/dump.json -d 0",
    "msprobe api_precision_compare": "-npu npu/*_details_*.csv -gpu gpu/*_details_*.csv -o out",
    "msprobe monitor": "npu_run/ -o out",
    "msprobe grad_compare": "npu_gradients/ gpu_gradients/ -o out",
    "msprobe parse": "pt x.npy",
    "msprobe convert": "-d device_dumps/ -f NCHW -out npy",
    "msprobe overflow": "-d device_dumps/ -n 3 -out out",
    "msprobe profile": "summary npu_profile/",
    "msprobe profile summary": "npu_profile/ --by name --top 5",
    "msprobe profile diff": "npu_profile/ gpu.trace.json --fail-on-slowdown 10",
    "msprobe profile framework": "JOB1/ --device 0 -o out",
    "msprobe gate": "results/ --policy policy.yaml --junit junit.xml",
    "msprobe overflow_check": "npu_dump/ -o out",
    "msprobe merge_result": "-i results/ -config merge.yaml -o merged",
    "msprobe demo": "-o out",
    "msprobe completion": "bash >> ~/.bash_completion",
    "msaccucmp": "convert -d device_dumps/ -out npy",
    "msaccucmp compare": "-m device_dumps/ -g ground_truth/ -f graph.json -out out",
    "msaccucmp convert": "-d device_dumps/ -f NCHW -out npy",
    "msaccucmp file_compare": "-m target.npy -g bench.npy -out out",
    "msaccucmp overflow": "-d device_dumps/ -out out",
    "msaccucmp dump_data_conversion": "-target numpy -type offline -i device_dumps/ -o npy",
    "pt": "'x.npy[0,:8]'",
    "cn": "-m target.npy -g bench.npy -p 5",
    "pk": "-f dump.json -n Functional.linear",
    "dc": "-n device_dumps/ -f NCHW",
    "cad": "-m device_dumps/",
    "vc": "-m device_dumps/ -g ground_truth/",
    "open": "npu_dump/ gpu_dump/ --rank 3",
    "list": "",
    "search": "linear",
    "show": "Functional.linear.3.forward",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(mask_text(message))  # it repeats the words that it did not know

    def format_help(self) -> str:
        return f"{super().format_help()}\nexample: {self.prog} {EXAMPLES[self.prog]}".rstrip() + "\n"


def as_sentence(about: str) -> str:
    return f"{about[0].upper()}{about[1:]}."
