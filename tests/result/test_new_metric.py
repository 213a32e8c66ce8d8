"""A metric that is declared in flopsx/result is saved, merged and compared with no other edit."""

import shutil
import subprocess
import sys

from tests.helpers import ROOT

JOB = """
import json, sys
import flopsx

paths = []
for number, value in enumerate([None, 5, 3]):
    document = json.load(open(sys.argv[1]))
    document["rank"] = {"number": number, "world_size": 3, "job_id": "j"}
    if value:
        for record in (document["ops"][0], *(each["forward"] for each in document["nodes"][2:4])):
            record.update(spent=value)
    paths.append(f"{number}.json")
    json.dump(document, open(paths[-1], "w"))

flopsx.merge(paths).save("job.json")
job = flopsx.load("job.json")
assert job == flopsx.merge(map(flopsx.load, paths))
assert (job.ops[0].spent, job.ops[1].spent) == (8, None)
assert job.total.forward.spent == 16
assert job.ops[0].host_seconds == 3 * flopsx.load(paths[0]).ops[0].host_seconds

change = flopsx.diff(flopsx.merge(paths[::2], partial=True), job, by="spent").total
assert (job.steps, change.values("spent")) == (2, (3, 8))
"""


def test_a_new_metric_is_saved_merged_and_compared(tmp_path):
    shutil.copytree(ROOT / "flopsx", tmp_path / "flopsx", ignore=shutil.ignore_patterns("*.so"))

    def insert(name, before, text):
        path = tmp_path / "flopsx" / "result" / name
        path.write_text(path.read_text().replace(before, text + before, 1))

    fields = "    spent: int | None = None\n\n"
    insert("cost.py", "    @property", fields)
    insert("op.py", "    @property", fields)
    insert("metrics.py", 'Metric("calls"', "Metric('spent', 'spent', 'bytes', 'measured'),")
    sample = ROOT / "tests" / "result" / "format-1.json"
    subprocess.run([sys.executable, "-c", JOB, sample], cwd=tmp_path, check=True)
