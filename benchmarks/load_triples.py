"""The time and the peak memory of reading and dividing a file of triples, by default a synthetic one."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from knowledge_graphs import synthetic

from pag_ipu import kge


def write(path, count):
    with open(path, "w") as file:
        for part in np.array_split(synthetic(count // 2, count), 100):
            file.writelines(f"entity/Q{h}\tproperty/P{r}\tentity/Q{t}\n" for h, r, t in part.tolist())


def load(path):
    start = time.perf_counter(), time.process_time()
    graph = kge.read_graph(path)
    wall, cpu = time.perf_counter() - start[0], time.process_time() - start[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{graph}\nwall {wall:.1f} s, CPU {cpu:.1f} s, peak {peak / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a file of your own")
    parser.add_argument("--triples", type=int, default=10_000_000)
    args = parser.parse_args()
    if args.path:
        return load(args.path)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "triples.tsv"), args.triples)
        # A new process, so that the peak is the reader's.
        subprocess.run([sys.executable, __file__, Path(folder, "triples.tsv")], check=True)


if __name__ == "__main__":
    main()
