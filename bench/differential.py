"""The long differential run: seeded sequences, given to the Lean model and to the runtime on real mounts."""

import argparse
import json
import multiprocessing
import os
import platform
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from shepherd.store.files import checkout

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from proofs import sequences

A_WORKSPACE = 100  # Sequences.


def batch(seeds):
    """What the sequences exercised. A batch ends at its first disagreement, which may have spoilt the workspace."""
    top = Path(tempfile.mkdtemp(prefix="differential-"))
    (root := top / "project").mkdir()
    os.environ["XDG_CACHE_HOME"] = str(top / "cache")  # A store that got a removed one's inodes would get its layers too.
    try:
        with sequences.pair(root) as both:
            for seed in seeds:
                try:
                    both.check(seed)
                except sequences.Disagreement as error:
                    return both.counts, [str(error)]
                both.counts["agreed"] += 1
            return both.counts, []
    finally:
        checkout.remove(top)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/differential.json")
    args = parser.parse_args()
    sequences.lake("build", "model")
    seeds = range(args.first, args.first + args.sequences)
    batches = [seeds[start : start + A_WORKSPACE] for start in range(0, len(seeds), A_WORKSPACE)]
    counts, disagreements, began = Counter(), [], time.monotonic()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for more, errors in pool.map(batch, batches):
            counts += more
            disagreements += errors
            print(*errors, f"{counts['agreed']} of {len(seeds)} agree", sep="\n", flush=True)
            result = {
                "first_seed": args.first,
                "sequences": len(seeds),
                "agreed": counts["agreed"],
                "disagreements": disagreements,
                "exercised": {name: counts[name] for name in sorted(counts) if name != "agreed"},
                "seconds": round(time.monotonic() - began),
                "machine": {"kernel": platform.release(), "cores": os.cpu_count(), "root": os.geteuid() == 0},
            }
            args.out.write_text(json.dumps(result, indent=2) + "\n")
    return bool(disagreements)


if __name__ == "__main__":
    sys.exit(main())
