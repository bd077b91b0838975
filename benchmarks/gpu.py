"""Steps on the null CUDA device, projected to an RTX 4090.

Each part of each row is measured in a process of its own and kept in gpu.json, from which the tables are written. So
any of them can be measured again alone: `python benchmarks/gpu.py exact --rows resnet50`. With no part, it only writes.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

import headline
from gpu_cases import BY_HAND, DIVISORS, PUBLISHED, ROWS, TILES, VARIED
from page import publish
from timing import table

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "gpu.json"
PARTS = {  # and the rows of each
    "exact": list(ROWS),
    "first": ["resnet50"],
    "varied": list(VARIED),
    "checkpointed": list(ROWS),
    "by_hand": list(BY_HAND),
    "tiles": list(TILES),
    "published": ["timm"],
    "compiled": list(ROWS),
    "compiled_fits": list(ROWS),
}
SLOW = "compiled", "compiled_fits"  # Inductor takes minutes for each row, so they are measured only when named
NOT_MEASURED = "not measured"


def kept():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def measure(part, row):
    print(part, row, file=sys.stderr, flush=True)
    command = [HERE.parent / "nullgpu" / "run", sys.executable, HERE / "gpu_figures.py", part, row]
    # With glibc's defaults, resident memory is what a user's would be.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    results = kept()
    results.setdefault(part, {})[row] = json.loads(output.splitlines()[-1])
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


def cell(figures, form):
    if not figures:
        return NOT_MEASURED
    return "refused" if "refused" in figures else form.format(**figures)


def summary(results):
    def cells(key):
        exact, checkpointed, compiled, compiled_fits = (
            results.get(part, {}).get(key, {}) for part in ("exact", "checkpointed", *SLOW)
        )
        return [
            cell(exact.get("stock") or checkpointed.get("stock"), "{step_ms:.0f} ms, {allocated_mib:,} MiB"),
            *(cell(exact.get(name), "{time:.2f}") for name in [*shares, "fits"]),
            cell(compiled, "{time:.2f} in {memory:.2f}"),
            cell(compiled_fits, "{time:.2f}"),
            cell(checkpointed, "{time:.2f} in {memory:.2f}"),
        ]

    shares = [f"1/{divisor}" for divisor in DIVISORS]
    header = ["model, batch", "stock", *shares, "it fits", "compiled stock", "compiled, it fits", "checkpointed"]
    return table(header, [[row.title, *cells(key)] for key, row in ROWS.items()])


def budgets(results):
    def cells(figures):
        if "refused" in figures:
            return ["refused", "", "", "", ""]
        reserved = max(figures["reserved_mib"], figures["warm_reserved_mib"])
        counts = [f"{figures[name]:,.0f}" for name in ("host_ms", "device_ms", "launches", "waits")]
        return [f"{reserved / figures['budget_mib']:.2f}" if "budget_mib" in figures else "", *counts]

    rows = [
        [row.title if name == "stock" else "", name, *cells(found[name])]
        for key, row in ROWS.items()
        if (found := results.get("exact", {}).get(key))
        for name in ["stock", *(f"1/{divisor}" for divisor in DIVISORS)]
    ]
    return table(["model, batch", "step", "reserved over budget", "host, ms", "device, ms", "launches", "waits"], rows)


def resnet(results):
    converted = results.get("exact", {}).get("resnet50", {}).get("converted")
    first = results.get("first", {}).get("resnet50")
    rows = [
        ["converted, outside any block: time over stock's", cell(converted, "{time:.2f}")],
        ["the first step in 1/4, with cold caches: seconds more than a stock step", cell(first, "{extra_s}")],
    ]
    return table(["ResNet-50, 256", ""], rows)


def varied(results):
    rows = []
    for key, case in VARIED.items():
        found = results.get("varied", {}).get(key)
        rows.append([case.title, cell(found, "{host:.2f}"), f"{case.steps:,}", cell(found, "{growth_mib}")])
    return table(["ResNet-50, 64, in 1/4", "host time over a steady step's", "steps", "host memory gained, MiB"], rows)


def by_hand(results):
    def cells(found):
        def beside_stock(name):
            if (figures := found.get(name)) is None or "refused" in figures:
                return "" if figures is None else "refused"
            return f"{figures['step_ms'] / found['stock']['step_ms']:.2f} in {figures['reserved_mib'] / 1024:.1f} GiB"

        return [
            f"{found['stock']['step_ms']:,.0f} ms in {found['stock']['reserved_mib'] / 1024:.1f} GiB",
            *map(beside_stock, ways),
        ]

    ways = [
        "checkpointing",
        "exact in checkpointing",
        "accumulation",
        "exact in accumulation",
        "exact in a tenth",
        "liger",
    ]
    header = ["step", "stock", "checkpointing", "`exact` in that", "accumulation", "`exact` in that", "`exact` in 1/10"]
    header.append("Liger Kernel")
    return table(header, [[title, *cells(results["by_hand"][key])] for key, title in BY_HAND.items()])


def tiles(results):
    def cells(found):
        def beside_stock(name):
            return f"{found[name] / found['stock']['step_ms']:.2f}" if found["stock"] else f"{found[name] / 1000:.1f} s"

        shares = [f"{found['reserved_mib'] / found['budget_mib']:.2f}", f"{found['flops_ratio']:.2f}"]
        halos = f"{found['tiles']}, {found['halo_ratio']:.0%}"
        return [*map(beside_stock, ("step_ms", "device_ms")), *shares, halos, f"{found['host_mib'] / 1024:.1f} GiB"]

    header = [
        "step",
        "time",
        "the device's alone",
        "reserved over budget",
        "arithmetic",
        "most tiles, and their halos",
        "host memory",
    ]
    return table(header, [[title, *cells(results["tiles"][key])] for key, title in TILES.items()])


def published(results):
    def cells(name, kind):
        read, projected = getattr(PUBLISHED[name], kind), results["published"]["timm"][name][kind]
        return [f"{read:,}", f"{projected:,}", f"{projected / read:.2f}"]

    header = ["timm's model", "training on an RTX 3090: published", "projected", "ratio"]
    header += ["inference on an RTX 4090: published", "projected", "ratio"]
    return table(header, [[f"`{name}`", *cells(name, "training"), *cells(name, "inference")] for name in PUBLISHED])


def write():
    results, host = kept(), torch.device("cpu")
    publish("benchmarks.md", "gpu", "\n\n".join(part(results) for part in (summary, budgets, resnet, varied)), host)
    if BY_HAND.keys() <= results.get("by_hand", {}).keys():
        publish("benchmarks.md", "gpu_by_hand", by_hand(results), host)
        headline.write(results["by_hand"])
    if TILES.keys() <= results.get("tiles", {}).keys():
        publish("benchmarks.md", "gpu_tiles", tiles(results), host)
    if "published" in results:
        publish("benchmarks.md", "gpu_published", published(results), host)


def update(parts=tuple(part for part in PARTS if part not in SLOW), rows=None):
    for part in parts:
        for row in PARTS[part]:
            if rows is None or row in rows:
                measure(part, row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, *VARIED, *BY_HAND, *TILES])
    parser.add_argument("--no-write", action="store_true", help="keep the results, and leave the manual as it is")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}. Choose from {', '.join(PARTS)}")
    update(options.parts, options.rows)
    if not options.no_write:
        write()


if __name__ == "__main__":
    main()
