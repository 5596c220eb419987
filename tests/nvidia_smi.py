"""Stands in for nvidia-smi. Its first argument is a JSON file of [capability, driver] by card."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    _, listed, query, *_ = sys.argv
    fields = query.removeprefix("--query-gpu=").split(",") if query != "-L" else ["name"]
    for capability, driver in json.loads(Path(listed).read_text()):
        if capability is None and "compute_cap" in fields:
            print('Field "compute_cap" is not a valid field to query.')
            sys.exit(2)
        card = {"name": "Tesla V100-SXM2-16GB", "memory.total": "16384 MiB"}
        card |= {"compute_cap": capability, "driver_version": driver}
        print(", ".join(card[field] for field in fields))
