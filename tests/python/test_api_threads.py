"""The Python package under threads, futures, signals, forks and interpreter exit."""

import asyncio
import concurrent.futures
import gc
import os
import queue
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support import assert_close, make_graph, make_model, node, open_session, random

import ferrule

WEIGHT = random(8, 8)
FOR_EVER = {"trips": np.array(2**62)}


def product():
    return make_model([node("MatMul", "x w", "y")], {"x": (np.float32, ["n", 8])}, "y", {"w": WEIGHT})


def counter():
    """Counts to `trips`."""
    count, flag = (np.int64, []), (np.bool_, [])
    body = make_graph(
        [node("Add", "sum one", "next"), node("Identity", "go", "again")],
        {"trip": count, "go": flag, "sum": count},
        {"again": flag, "next": count},
    )
    loop = node("Loop", "trips yes zero", "total", body=body)
    return make_model([loop], {"trips": count}, "total", {"one": 1, "zero": 0, "yes": True})


def check_counts(session):
    assert session.run(None, {"trips": np.array(3)})[0] == 3


def test_many_threads_share_a_session():
    session = open_session(product(), compile_mode="background", threads=2)

    def work(seed):
        for rows in range(1, 60):
            x = random(rows % 7 + 1, 8, seed=seed)
            assert_close(
                session.run(None, {"x": x}) if rows % 3 else session.submit(None, {"x": x}).result(), [x @ WEIGHT]
            )

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert session.stats()["runs"] == 8 * 59


def test_futures_work_with_the_standard_library_and_outlive_their_session():
    session = open_session(product())
    futures = {session.submit(["y"], {"x": random(rows, 8)}): rows for rows in range(1, 20)}

    async def awaited(session):
        return await asyncio.wrap_future(session.submit(None, {"x": random(2, 8)}))

    assert_close(asyncio.run(awaited(session)), [random(2, 8) @ WEIGHT])
    del session
    gc.collect()
    for future in concurrent.futures.as_completed(futures, timeout=60):
        assert_close(future.result(), [random(futures[future], 8) @ WEIGHT])
        assert not future.cancel()


def test_cancelling_a_future_stops_its_run():
    session, calls = open_session(counter()), []
    future = session.submit(None, FOR_EVER)
    future.add_done_callback(calls.append)
    with pytest.raises(TimeoutError):
        future.result(0.05)
    assert future.running() and future.cancel() and future.cancelled()
    assert concurrent.futures.wait([future], timeout=60).done == {future}  # only once the run has really stopped
    assert calls == [future]
    check_counts(session)


def test_a_callback_may_run_the_session():
    session, results = open_session(counter()), queue.Queue()

    def run_again(*_):
        results.put(session.run(None, {"trips": 2}, ferrule.RunOptions())[0])

    session.run_async(None, {"trips": 2000}, run_again, None)
    assert results.get(timeout=60) == 2


def test_terminate_stops_a_run_from_another_thread():
    session, options = open_session(counter()), ferrule.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for _ in range(2):
        with pytest.raises(ferrule.CancelledError):
            session.run(None, FOR_EVER, options)
    options.terminate = False
    assert session.run(None, {"trips": 3}, options)[0] == 3


def test_terminate_stops_a_run_however_close_to_its_start():
    session = open_session(counter())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for delay in range(200):
            options = ferrule.RunOptions()
            running = pool.submit(session.run, None, FOR_EVER, options)
            for _ in range(delay % 8):
                time.sleep(0)
            options.terminate = True
            assert isinstance(running.exception(60), ferrule.CancelledError)


def test_endless_runs_hold_up_neither_another_session_nor_a_run_on_the_callers_thread():
    busy, other = open_session(counter()), open_session(counter())
    endless = [busy.submit(None, FOR_EVER) for _ in range(max(8, os.cpu_count()) + 1)]
    pool = concurrent.futures.ThreadPoolExecutor(1)
    try:
        assert other.submit(None, {"trips": 3}).result(60)[0] == 3
        assert pool.submit(busy.run, None, {"trips": 3}, ferrule.RunOptions()).result(60)[0] == 3
    finally:
        for future in endless:
            future.cancel()
    assert not concurrent.futures.wait(endless, timeout=60).not_done


def test_a_handler_of_ctrl_c_may_terminate_the_run():
    session, options = open_session(counter()), ferrule.RunOptions()
    previous = signal.signal(signal.SIGINT, lambda *_: setattr(options, "terminate", True))
    try:
        with pytest.raises(ferrule.CancelledError):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            session.run(None, FOR_EVER, options)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("options", [None, ferrule.RunOptions()], ids=["plain", "with options"])
def test_ctrl_c_interrupts_a_run_which_does_not_hold_the_gil(options):
    session = open_session(counter())
    check_counts(session)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            session.run(None, FOR_EVER, options)
    finally:
        signal.signal(signal.SIGINT, previous)
    check_counts(session)


def test_a_signal_handler_that_does_not_raise_lets_the_run_go_on():
    session, heard = open_session(counter()), []

    def handler(*_):
        heard.append(True)
        if len(heard) == 2:
            raise TimeoutError
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()

    previous = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(TimeoutError):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            session.run(None, FOR_EVER)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_stats_give_the_latencies_of_whole_runs():
    session = open_session(counter())
    assert session.stats()["latency_seconds"] == dict.fromkeys(["count", "total", "p50", "p90", "p99", "max"], 0)
    start = time.perf_counter()
    for trips in [1] * 9 + [1000]:
        session.run(None, {"trips": np.array(trips)})
    elapsed, stats = time.perf_counter() - start, session.stats()
    latency = stats["latency_seconds"]
    assert latency["count"] == 10 < stats["runs"]
    assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"] <= latency["total"] <= elapsed
    assert stats["waiting"] == stats["wait_seconds"]["count"] == stats["wait_seconds"]["max"] == 0


def run_script(script, model, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    start = "import ferrule, logging, os, sys, threading, numpy as np\nif True:"
    return subprocess.run(
        [sys.executable, "-c", start + script, tmp_path / "model.onnx"], capture_output=True, text=True, timeout=60
    )


def test_the_interpreter_exits_cleanly_with_work_in_flight(tmp_path):
    script = """
        logging.basicConfig(level=logging.DEBUG, filename=os.devnull)
        session = ferrule.InferenceSession(sys.argv[1], threads=1)
        threading.Thread(target=session.run, args=(None, {"trips": 2**62}), daemon=True).start()
        for _ in range(4):
            session.submit(None, {"trips": 2**62}).add_done_callback(lambda future: print(future.cancelled()))"""
    result = run_script(script, counter(), tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n" * 4, "")


BUSY_AT_EXIT = {
    "threads that submit": """
        def serve():
            while True:
                with contextlib.suppress(Exception):
                    future = session.submit(None, {"trips": 2**62})
                    begun.set()
                    future.result()
        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()""",
    "threads that run": """
        def serve(options):
            while True:
                session.run(None, {"trips": 50}, options)
                begun.set()
        for options in (None, ferrule.RunOptions()):
            threading.Thread(target=serve, args=[options], daemon=True).start()""",
    "a chain of callbacks": """
        def again(*_):
            session.run_async(None, {"trips": 2**62 if begun.is_set() else 50}, again, None)
            begun.set()
        again()""",
    "a callback that never returns": """
        session.submit(None, {"trips": 2**62}).add_done_callback(lambda _: threading.Event().wait())
        begun.set()""",
}


@pytest.mark.parametrize("case", BUSY_AT_EXIT)
def test_the_interpreter_exits_while_more_work_keeps_coming(case, tmp_path):
    start = """
        import contextlib
        session, begun = ferrule.InferenceSession(sys.argv[1], threads=1), threading.Event()"""
    result = run_script(start + BUSY_AT_EXIT[case] + "\n        begun.wait()", counter(), tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_later_exit_handler_may_still_run(tmp_path):
    (tmp_path / "model.onnx").write_bytes(counter().SerializeToString())
    script = """if True:
        import atexit, sys
        atexit.register(lambda: print(*session.run(None, {"trips": 2}), *session.submit(None, {"trips": 3}).result()))
        import ferrule
        session = ferrule.InferenceSession(sys.argv[1])
        session.submit(None, {"trips": 2**62})"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], capture_output=True, timeout=60)
    assert (result.stdout, result.stderr) == (b"2 3\n", b"")


def test_futures_work_on_both_sides_of_a_fork(tmp_path):
    script = """
        session = ferrule.InferenceSession(sys.argv[1], threads=2)
        feed = {"x": np.ones((2, 8), np.float32)}
        expected = session.submit(None, feed).result()[0]
        child = os.fork()
        assert np.allclose(session.submit(None, feed).result(30)[0], expected)
        sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"""
    result = run_script(script, product(), tmp_path)
    assert result.returncode == 0, result.stderr


def powers():
    """Multiplies a square of `x` by itself a thousand times, so the value of `size` decides how long a run takes."""
    nodes = [node("Expand", "x size", "x0")]
    nodes += [node("MatMul", f"x{index} x0", f"x{index + 1}") for index in range(1000)]
    return make_model(nodes, {"x": (np.float32, [1]), "size": (np.int64, [2])}, "x1000")


def test_ctrl_c_interrupts_a_quick_run_that_waits_for_a_core(tmp_path):
    script = """
        import signal, time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        session = ferrule.InferenceSession(sys.argv[1], compile_mode="strict", cache_dir="")
        small = {"x": np.zeros(1, np.float32), "size": np.array([96, 96])}
        for _ in range(3):
            session.run(None, small)
        longer = [session.submit(None, small | {"size": np.array([288, 288])}) for _ in range(8)]
        while session.stats()["runs"] < 11:
            time.sleep(0.001)
        try:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                session.run(None, small)
        except KeyboardInterrupt:
            print(sum(each.cancel() for each in longer) > 1)
    """
    result = run_script(script, powers(), tmp_path)
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr


def test_long_runs_on_every_core_do_not_hold_up_short_ones(tmp_path):
    script = """
        import time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        busy, other = (ferrule.InferenceSession(sys.argv[1], compile_mode="strict", cache_dir="") for _ in range(2))
        small = {"x": np.zeros(1, np.float32), "size": np.array([32, 32])}
        long = [busy.submit(None, small | {"size": np.array([1500, 1500])}) for _ in range(2)]
        while not busy.stats()["waiting"]:
            time.sleep(0.001)
        for session in (busy, other):
            session.run(None, small)
        print([each.cancel() for each in long], other.stats()["wait_seconds"]["count"])
    """
    result = run_script(script, powers(), tmp_path)
    assert (result.returncode, result.stdout) == (0, "[True, True] 0\n"), result.stderr
