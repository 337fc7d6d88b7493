"""`cpu` on random graphs with unread rows and repeated values, against `reference` run one node at a time.

FERRULE_RANDOM_ROWS=FIRST:END picks the seeds, such as 0:20000.
"""

import os

import pytest
from cpu_support import guarded
from random_rows import Rows
from support import CPU_ISAS, open_session, value_info
from test_random_graphs import assert_same

SEEDS = range(*map(int, os.environ.get("FERRULE_RANDOM_ROWS", "0:500").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_rows(seed):
    graph = Rows(seed)
    model = graph.model()
    options = {"cpu_isa": graph.pick(*CPU_ISAS), "compile_mode": graph.pick("strict", "strict", "frozen")}
    session = open_session(model, backends=["cpu"], **options)
    assert_same(graph, model, session.run(None, guarded(graph.feed)), options)
    assert not any(segment["failures"] for segment in session.report()["segments"]), "cpu fell back"


def test_those_graphs_skip_rows_at_every_kind_of_selector():
    selectors = []
    for seed in range(200):
        graph = Rows(seed)
        model = graph.model()
        for info in model.graph.input:
            info.CopyFrom(value_info(info.name, graph.feed[info.name]))
        findings = open_session(model).report()["skipping"]
        selectors += [each["op"] for each in findings if (each["work"], each["verdict"]) == ("unread rows", "skipped")]
    assert len(selectors) >= 50
    assert set(selectors) >= {"Slice", "Split", "Gather", "GatherElements", "GatherND", "Conv"}
