"""`msprof --export=on --output=FOLDER`. Each row is a real row, with the cells of one launch put in."""

import csv
import json
import random
import sys
import time
from pathlib import Path

MLP = "torch-910b3-cann91-mlp/*/PROF_*/mindstudio_profiler_output"
OVERLAPPING = "app-910b-l0-pypto/PROF_*/mindstudio_profiler_output/op_summary_*.csv"
COUNTER_TABLES = {
    "PipeUtilization": f"{MLP}/op_summary_*.csv",
    "ArithmeticUtilization": "torch-2023-arithmetic/kernel_details.csv",
    "MemoryL0": "torch-2023-memoryl0/*/*/kernel_details.csv",
}
# Seen in a real table, in the row of a Triton kernel.
JUNK_DTYPES = "1769422848;65535;INT32"
NOT_KERNELS = ("SDMA_SQE", "PCIE_DMA_SQE", "EVENT_RECORD", "PROFILING_ENABLE", "PROFILING_DISABLE")


def main(folder):
    raw = json.loads((folder / "device_0/data/tasks.data").read_text())
    settings, number = raw["settings"], raw["number"]
    time.sleep(settings["export_s"])
    failing = settings["failing_exports"]
    if failing is True or number in (failing or []):
        sys.exit("[ERROR] Export failed")

    def real_rows(pattern):
        for path in Path(settings["profiles"]).glob(pattern):
            with path.open(newline="") as file:
                return list(csv.DictReader(file))
        return [{}]

    chance = random.Random(f"{settings['seed']} export {number}")
    lost = settings["lost_launches"].get(str(number), chance.choice([0, 1, 2]))
    tasks = []
    for task in raw["tasks"][lost:]:
        if task["name"] in settings["overlapping"]:
            tasks += on_three_streams(task, real_rows(OVERLAPPING)[:3])
        elif task["name"] not in settings["dropped"]:
            tasks.append(task)
    end_ns = max((task["start_ns"] + task["duration_ns"] for task in tasks), default=0)
    for kind, start_ns in (("PROFILING_ENABLE", -1000), ("PROFILING_DISABLE", end_ns + 1000)):
        tasks.append({"kind": kind, "stream": 47, "start_ns": start_ns, "duration_ns": 20})
    for task_id, task in enumerate(tasks):
        task.update(id=task_id % 65536, start_ns=task["start_ns"] + raw["epoch_ns"])
    chance.shuffle(tasks)

    output = folder / "mindstudio_profiler_output"
    output.mkdir()
    stamp = time.strftime("%Y%m%d%H%M%S")
    header = list(real_rows(f"{MLP}/task_time_*.csv")[0])
    write(output / f"task_time_{stamp}.csv", [dict(zip(header, task_cells(task))) for task in tasks])  # noqa: B905
    templates = templates_of(raw, real_rows)
    kernels = [task for task in tasks if task["kind"] not in NOT_KERNELS]
    write(output / f"op_summary_{stamp}.csv", [kernel_row(task, templates, settings) for task in kernels])


def on_three_streams(task, real_call):
    """Split a task as one real call was split."""
    starts = [float(row["Task Start Time(us)"].strip()[-10:]) for row in real_call]
    ends = [start + float(row["Task Duration(us)"]) for start, row in zip(starts, real_call)]  # noqa: B905
    scale = task["duration_ns"] / (max(ends) - min(starts))
    return [
        task
        | {
            "stream": int(row["Stream ID"]),
            "start_ns": task["start_ns"] + round((start - min(starts)) * scale),
        }
        | {"duration_ns": round((end - start) * scale)}
        for row, start, end in zip(real_call, starts, ends)  # noqa: B905
    ]


def templates_of(raw, real_rows):
    """Return a real row for a cube kernel and one for a vector kernel, with this capture's columns."""
    group = raw["group"]
    counter_rows = real_rows(COUNTER_TABLES.get(group, f"op-910b-mix-gemv/*/{group}.csv"))
    templates = {}
    for core, cycles in (("AI_CORE", "aic_total_cycles"), ("AI_VECTOR_CORE", "aiv_total_cycles")):
        row = next(row for row in real_rows(f"{MLP}/op_summary_*.csv") if row["Task Type"] == core)
        names = list(row)[: list(row).index("Context ID") + 1]
        if raw["level"] == "Level0" or not raw["settings"]["has_shapes"]:
            names = [name for name in names if not name.startswith(("Input", "Output"))]
        busy_rows = (one for one in counter_rows if one.get(cycles, "0") not in ("0", "N/A", "NA"))
        counters = next(busy_rows, counter_rows[0])
        templates[core] = {name: row[name] for name in names} | {
            name: cell for name, cell in counters.items() if name.startswith(("aic", "aiv", "cube_"))
        }
        templates[core, "us"] = float(row["Task Duration(us)"])
    return templates


def names_of(task):
    if task["is_triton"]:
        return task["name"], task["name"]
    op_type = task["name"].removeprefix("npu_").title().replace("_", "")
    return op_type if task["name"].startswith(
        "npu_"
    ) else f"aclnn{op_type}_{op_type}AiCore_{op_type}", op_type


def kernel_row(task, templates, settings):
    core = "AI_VECTOR_CORE" if task["kind"] == "AI_VECTOR_CORE" else "AI_CORE"
    row = dict(templates[core])
    scale = task["duration_ns"] / 1e3 / templates[core, "us"]
    for name, cell in row.items():
        if name.endswith("_time(us)") and cell not in ("N/A", "NA"):
            row[name] = round(float(cell) * scale, 3)
    row["Op Name"], row["OP Type"] = names_of(task)
    row.update({"Task ID": task["id"], "Stream ID": task["stream"], "Task Type": task["kind"]})
    row["Task Start Time(us)"] = microseconds(task["start_ns"]) + "\t"
    row["Task Duration(us)"] = microseconds(task["duration_ns"])
    if task["blocks"]:
        row["Block Num"] = task["blocks"]
        row["Mix Block Num"] = 2 * task["blocks"] if task["kind"] == "MIX_AIC" else 0
    has_junk = task["is_triton"] and task["id"] % 2 and task["Input"]["Formats"]
    is_shapeless = task["name"] in settings["shapeless"] or (task["is_triton"] and not has_junk)
    for side in ("Input", "Output") if "Input Shapes" in row else ():
        for name, cell in task[side].items():
            row[f"{side} {name}"] = "N/A" if is_shapeless or not task[side]["Formats"] else cell
        if has_junk and not is_shapeless:
            row["Input Data Types"] = JUNK_DTYPES
    return row


def task_cells(task):
    name = "N/A" if task["kind"] in NOT_KERNELS else names_of(task)[1]
    times = [microseconds(task["start_ns"] + later_ns) + "\t" for later_ns in (0, task["duration_ns"])]
    return [0, name, task["kind"], task["stream"], task["id"], microseconds(task["duration_ns"]), *times]


def microseconds(time_ns):
    return f"{time_ns // 1000}.{time_ns % 1000:03}"


def write(path, rows):
    if rows:
        with path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([list(rows[0]), *(row.values() for row in rows)])


if __name__ == "__main__":
    main(Path(dict(argument.split("=", 1) for argument in sys.argv[1:])["--output"]))
