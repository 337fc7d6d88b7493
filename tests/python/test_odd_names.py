"""A model's names stay text wherever they are shown, and stay themselves wherever they are data."""

import logging
import subprocess

import numpy as np
import pytest
from support import CLI, make_model, node, open_session, require_backend

import ferrule

NAME = "a\nforged\r\t\x1b[2J\x7f\x85\x9b\u2028\u202e\u2066é\\n"
SHOWN = r"a\nforged\r\t\u001b[2J\u007f\u0085\u009b\u2028\u202e\u2066é\n"
X = np.float32([1, 2])


def assert_harmless(text):
    assert "forged" in text
    for line in text.split("\n"):
        assert line.isprintable() and not line.lstrip().startswith("forged"), text


def lookup():
    inputs = {NAME: (np.int64, [NAME])}
    return make_model([node("Gather", ["x", NAME], [NAME + "y"], name=NAME)], inputs, [NAME + "y"], {"x": X})


def unknown_operators():
    nodes = [node(NAME + op, "x", op, name=NAME) for op in "yz"]
    return make_model(nodes, {"x": X}, {"y": X, "z": X})


@pytest.mark.parametrize(
    "call",
    [
        lambda session: session.run(None, {}),
        lambda session: session.run(None, {"other": X}),
        lambda session: session.run(None, {NAME: X}),
        lambda session: session.run(None, {NAME: None}),
        lambda session: session.run(None, {NAME: [5]}),
        lambda session: session.run(["other"], {NAME: [0]}),
        lambda session: session.submit(["other"], {NAME: [0]}),
        lambda session: session.submit(None, {NAME: [5]}).result(),
        lambda session: session.set_profiles({"inputs": {}}),
        lambda session: session.refusal("cpu", NAME + "?"),
    ],
)
def test_an_exception_is_one_line(call):
    with pytest.raises(ferrule.Error) as raised:
        call(open_session(lookup()))
    assert_harmless(str(raised.value))
    assert "\n" not in str(raised.value)


def test_a_vendors_message_is_escaped_once():
    require_backend("onnxruntime")
    with pytest.raises(ferrule.Error) as raised:
        open_session(lookup(), backends=["onnxruntime"], require_full=True).run(None, {NAME: [5]})
    assert str(raised.value).isprintable() and "\\\\" not in str(raised.value)


def test_a_message_of_several_lines_keeps_its_own():
    with pytest.raises(ferrule.UnsupportedError) as raised:
        open_session(unknown_operators(), backends=["cpu"])
    assert_harmless(str(raised.value))
    assert sum(line.startswith(f"  {SHOWN}") for line in str(raised.value).split("\n")) == 2


def test_text_is_escaped_and_data_is_not(caplog):
    with caplog.at_level(logging.DEBUG, "ferrule"):
        session, progress = open_session(lookup(), exclude_ops=["Gather"]), []
        session.build({NAME: [0]}, progress=lambda done, total, what: progress.append(what))
    for text in (caplog.text, session.summary(dry_run=True), "\n".join(progress), repr(session.get_inputs())):
        assert_harmless(text)
    assert SHOWN in caplog.text and SHOWN in session.summary()
    assert (session.get_inputs()[0].name, session.get_inputs()[0].shape) == (NAME, [NAME])
    assert session.report()["segments"][0]["nodes"] == [NAME]


def test_a_name_that_is_not_utf8_can_be_fed_and_fetched():
    model = make_model([node("Neg", "in##", "out##")], {"in##": X}, "out##").SerializeToString()
    session = open_session(model.replace(b"##", b"\xff\x9b"))
    (name,), (output,) = ([port.name for port in ports] for ports in (session.get_inputs(), session.get_outputs()))
    assert name.encode(errors="surrogateescape") == b"in\xff\x9b"
    for options in (None, ferrule.RunOptions()):
        assert session.run([output], {name: X}, options)[0].tolist() == [-1, -2]
    with pytest.raises(ferrule.InvalidArgumentError, match=r"missing input 'in\\xff\\x9b'"):
        session.run(None, {})


@pytest.mark.parametrize(
    "line",
    [
        "run -vv -o out.npz",
        "run --shape 1x1",
        "inspect",
        "explain --exclude-ops Gather",
        "explain --dump load",
        "explain --dump specialise",
        "verify",
        "build",
        "bench -n 1",
    ],
)
def test_the_tool_prints_no_forged_line(line, tmp_path):
    for model in (lookup(), unknown_operators()):
        (tmp_path / "odd.onnx").write_bytes(model.SerializeToString())
        result = subprocess.run([CLI, *line.split(), "odd.onnx", "--backends=cpu"], capture_output=True, cwd=tmp_path)
        assert_harmless((result.stdout + result.stderr).decode())
