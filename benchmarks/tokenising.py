"""Time and peak memory of `rwkvtrain prepare`, beside the tokenizers library's own batch call.

python benchmarks/tokenising.py wiki.test.raw 20B_tokenizer.json --megabytes 150 1500
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from processes import measure
from tokenizers import Tokenizer

LIBRARY_BATCH_BYTES = 2 << 20


def prepare(corpus: Path, tokenizer: Path) -> tuple[float, float, bool]:
    """(seconds, peak MiB, whether the cache answered) of a whole process, start-up included."""
    command = [sys.executable, "-m", "rwkvtrain.prepare", "--json", f"--tokenizer={tokenizer}"]
    command += [f"--data_file={corpus}", f"--cache_dir={corpus.parent / 'cache'}"]
    run = measure(*command)
    return run.seconds, run.peak_mib, json.loads(run.output)["cached"]


def library_seconds(corpus: Path, tokenizer: Path) -> float:
    """Only the calls themselves: no reading, hashing, converting or writing."""
    encoder, seconds = Tokenizer.from_file(str(tokenizer)), 0.0
    with corpus.open(encoding="utf-8") as file:
        while lines := file.readlines(LIBRARY_BATCH_BYTES):
            began = time.perf_counter()
            encoder.encode_batch_fast(lines, add_special_tokens=False)
            seconds += time.perf_counter() - began
    return seconds


@contextmanager
def repeated(text: bytes, megabytes: int) -> Iterator[tuple[Path, float]]:
    """A corpus in a folder of its own, and its exact size in MB."""
    with tempfile.TemporaryDirectory() as home:
        corpus = Path(home, "corpus.txt")
        with corpus.open("wb") as file:
            file.writelines([text] * round(megabytes * 1e6 / len(text)))
        yield corpus, corpus.stat().st_size / 1e6


def scale(sample: bytes, tokenizer: Path, megabytes: int) -> None:
    for form, text in (("lines", sample), ("one line", sample.replace(b"\n", b" "))):
        with repeated(text, megabytes) as (corpus, size):
            seconds, peak, _ = prepare(corpus, tokenizer)
            report = f"{size:.0f} MB, {form}: {seconds:.1f} s, peak {peak:.0f} MiB"
            moved = Path(shutil.copy(corpus, corpus.with_name("moved.txt")))
            for label, path in (("warm", corpus), ("moved copy", moved)):
                again, _, cached = prepare(path, tokenizer)
                report += f"; {label} {again:.2f} s{'' if cached else ' (NOT CACHED)'}"
            print(report, flush=True)


def compare(sample: bytes, tokenizer: Path, megabytes: int) -> None:
    with repeated(sample, megabytes) as (corpus, size):
        ours = prepare(corpus, tokenizer)[0]
        theirs = library_seconds(corpus, tokenizer)
    rates = f"ours {size / ours:.2f} MB/s, library {size / theirs:.2f} MB/s"
    print(f"{size:.0f} MB: {rates}: {theirs / ours:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="UTF-8 text, repeated to make each corpus")
    parser.add_argument("tokenizer", type=Path, help="a tokenizer.json")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[150, 1500])
    parser.add_argument("--rounds", type=int, default=3, help="of the comparison, on 100 MB")
    options = parser.parse_args()
    for megabytes in options.megabytes:
        scale(options.text.read_bytes(), options.tokenizer, megabytes)
    # Last, because a child's peak counts the memory that its parent had at the fork.
    for _ in range(options.rounds):
        compare(options.text.read_bytes(), options.tokenizer, 100)


if __name__ == "__main__":
    main()
