"""Runs a whole suite. A crash costs one check, and an interrupted run goes on where it stopped."""

import argparse
import collections
import json
import os
import re
import sys
from pathlib import Path

from conformance import workers


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("suite", choices=["opinfo", "architectures", "images"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--only", default="", help="a regular expression for the names of checks")
    parser.add_argument("--samples", type=int, default=12, help="the most inputs for one check")
    parser.add_argument("--seed", type=int, default=0, help="chooses the inputs")
    parser.add_argument(
        "--log", type=Path, help="keeps results; what it shows as passed is skipped"
    )
    options = parser.parse_args()
    os.environ.update(HOTPASS_STRICT="1", HOTPASS_VERIFY="1", OMP_NUM_THREADS="1")

    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = dict(map(json.loads, lines))
    with workers.Workers(options.suite, options.jobs) as pool:
        names = [name for name in pool.names(options.device) if re.search(options.only, name)]
        pending = [name for name in names if name not in results or results[name]["failures"]]
        for name, result in pool.check(pending, options.device, options.samples, options.seed):
            results[name] = result
            for failure in result["failures"]:
                print(f"FAILED {name}: {failure}\n", flush=True)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps([name, result]), file=log)
    return summarize({name: results[name] for name in names})


def summarize(results):
    entries = collections.defaultdict(collections.Counter)
    for name, result in results.items():
        entries[name.split("/")[0]].update(
            passed=result["passed"], excused=result["excused"], failed=len(result["failures"])
        )
    total = sum(entries.values(), collections.Counter())
    failing = [name for name, counts in entries.items() if counts["failed"]]
    passing = sum(counts["passed"] > 0 and not counts["failed"] for counts in entries.values())
    calls = sorted({call for result in results.values() for call in result["calls"]})
    print(f"Left to torch, at least once ({len(calls)}): {' '.join(calls)}\n")
    print(f"Samples: {total['passed']} pass, {total['failed']} fail, and", end=" ")
    print(f"{total['excused']} also fail with aot_eager.")
    print(f"Entries: {passing} pass, {len(failing)} fail, and", end=" ")
    print(f"{len(entries) - passing - len(failing)} have no sample that aot_eager passes.")
    return f"Failing: {' '.join(failing)}" if failing else 0


if __name__ == "__main__":
    sys.exit(main())
