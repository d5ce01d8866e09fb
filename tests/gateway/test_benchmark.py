"""The benchmark works. What it measures is not judged here."""

import subprocess
import sys

import pytest

from benchmarks.report import table
from tests.harness.processes import ROOT


def test_the_table_says_better_or_worse_by_more_than_one():
    figures = {"rate": {"ours": [300], "peer": [25]}, "idle": {"ours": [60], "peer": [40]}}
    assert [row.split("|")[-2].strip() for row in table(figures).splitlines()[2:]] == [
        "12.0 times better",
        "1.5 times worse",
    ]


@pytest.mark.slow
def test_a_round_prints_its_figures_and_checks_every_answer():
    pytest.importorskip("psutil")
    flags = ["--rounds", "1", "--without-peer", "--only", "first", "--side", "ours", "--side", "floor"]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks", *flags], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "| Time added to the first token, ms |" in run.stdout and "ours 30 of 30" in run.stdout


@pytest.mark.slow
def test_the_stores_benchmark_prints_its_figures(new_store):
    flags = ["--rounds", "1", "--jobs", "100", "--job-stores", new_store(), new_store()]
    run = subprocess.run([sys.executable, "-m", "benchmarks.store", *flags], cwd=ROOT, capture_output=True, text=True)
    assert "| An adoption |" in run.stdout, run.stderr


@pytest.mark.slow
def test_the_features_benchmark_checks_and_times_each_interface():
    flags = ["--rounds", "1", "--only", "evidence", "--only", "tool call"]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.features", *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert (run.returncode, [row.count("|") for row in run.stdout.splitlines()]) == (0, [7] * 6), run.stderr
