"""What is refused by name, before anything runs."""

import codecs

import pytest

import headrace
from tests.flow.workspace import sh, statuses
from tests.support.commands import fails

A = sh("echo > out/x")


@pytest.mark.parametrize(
    ("steps", "arguments", "cause"),
    [
        ({"a": A | {"in": {"i": "b.x"}}, "b": A | {"in": {"i": "a.x"}}}, [], "cycle: a -> b -> a"),
        ({"a": A | {"in": {"i": "a.x"}}}, [], "cycle: a -> a"),
        ({"a": A | {"in": {"i": "firts.x"}}}, [], "no step 'firts'; did you mean 'first'"),
        ({"a": A | {"in": {"i": "first.y"}}}, [], "'first' has no output 'y'"),
        ({"a": A | {"in": {"i": "first"}}}, [], "input 'i' of step 'a' is 'first'"),
        ({"a": A | {"in": {"i": "http://x.y"}}}, [], "input 'i' of step 'a' is 'http://x.y'"),
        ({"a": A | {"in": {"i": "file:none.csv"}}}, [], "input 'i' of step 'a': .*none.csv"),
        ({"a": A | {"in": {"i": "topic:a b"}}}, [], "not a legal topic name"),
        ({"a": A | {"in": {"i": "best:first.x"}}}, [], "'first' ranks nothing"),
        ({"a": A | {"in": {"../i": "first.x"}}}, [], "'../i' cannot name an input"),
        ({"a": sh("", "{in.rows}")}, [], "step 'a' has no input, output or parameter 'in.rows'"),
        ({"a": sh("", "{params.n}", param={"n": 1})}, [], "did you mean 'param.n'"),
        ({"a": A | {"env": {"N": "{param.n}"}}}, [], "'param.n'"),
        ({"a": A | {"out": ["../x"]}}, [], "'../x' cannot name an output"),
        ({"a": A | {"out": ["x", "x"]}}, [], "each name once"),
        ({"a": A | {"code": ["none.py"]}}, [], "'none.py' of step 'a' is not in"),
        ({"a": A | {"retry": 1}}, [], "no setting 'retry'; did you mean 'retries'"),
        ({"a": A | {"retries": -1}}, [], "retries of step 'a' is -1"),
        ({"a": A | {"timeout": "soon"}}, [], "timeout of step 'a' is 'soon'"),
        ({"a": A | {"timeout": 1e308}}, [], "timeout of step 'a' is 1e.308"),
        ({"a": A | {"memory": 512}}, [], "a size with its unit"),
        ({"a": A | {"cpu": True}}, [], "cpu of step 'a' is True"),
        ({"a": A | {"grid": {"n": []}}}, [], "grid of a.n is empty"),
        ({"a": A | {"grid": {"n": [1, 1]}}}, [], "has a point twice"),
        ({"a": A | {"grid": dict.fromkeys("abcde", tuple(range(10)))}}, [], "over 20,000 steps"),
        ({"a": {"run": "python x.py"}}, [], "since no shell splits it"),
        ({"a": {"run": ["a\0"]}}, [], "run of step 'a'"),
        ({"a": {"out": ["x"]}}, [], "step 'a' has no command"),
        ({"a": {"use": "none@1"}}, [], "no operation 'none@1'"),
        ({"a": A | {"cpu": 4096}}, [], "step 'a' needs cpu = 4096, and no host"),
        ({"a": A | {"memory": "900TiB"}}, [], "step 'a' needs memory = 900 TiB"),
        ({"a": A | {"gpu_memory": "9TiB"}}, [], "step 'a' needs gpu_memory = 9 TiB"),
        (
            {"a": A | {"gpu_memory": "8GiB"}},
            ["--processor=local:gpus=2x8GiB"],
            "most is gpu_memory = 7.5",
        ),
        ({}, ["--set=first.m=1"], "step 'first' has no parameter 'm'"),
        ({}, ["--set=none.n=1"], "no step 'none'"),
        ({}, ["--set=n=1"], "write it as STEP.PARAM"),
        ({}, ["--set=first.n=many"], "first.n cannot be 'many'; give a number"),
        ({}, ["--set=first.n=nan"], "cannot be 'nan'"),
        ({}, ["--set=first.n=1", "--grid=first.n=1,2"], "both a value and a grid"),
        ({}, ["--minimize=none.loss"], "no step 'none'"),
        ({}, ["--minimize=first.\udcff"], "is not UTF-8"),
        ({}, ["--processor=ray"], "no processor 'ray'"),
        ({}, ["--processor=dask"], "give the scheduler's address"),
        ({}, ["--processor=dask:tcp://127.0.0.1:port"], "give the scheduler's address"),
        ({}, ["--processor=local:jobs=0"], "give a number above 0"),
    ],
)
def test_a_mistake_is_named_and_nothing_runs(workspace, steps, arguments, cause):
    workspace.write(first=sh(f"echo ran > {workspace.journal}", param={"n": 1}), **steps)
    with pytest.raises(headrace.InvalidArgument, match=cause):
        workspace.run(*arguments)
    assert (workspace.journal.read_text(), workspace.ask("list")) == ("", [])


def test_the_command_says_so_in_one_line(workspace):
    workspace.file.write_text("[[step]]\nrun = ['true']")
    assert "needs a name, as in [step.NAME]" in fails(
        "flow", "run", workspace.file, cwd=workspace.folder
    )
    assert "there is no store in" in fails("flow", "show", 1, "--store", workspace.store_dir)


def test_code_may_not_take_the_place_of_inputs_or_outputs(workspace):
    (workspace.folder / "metrics.json").touch()
    workspace.write(a=A | {"code": ["*.json"]})
    with pytest.raises(headrace.InvalidArgument, match=r"has 'metrics\.json', but"):
        workspace.run()


@pytest.mark.parametrize("mark", [codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_a_file_saved_on_windows_is_the_same_flow(workspace, mark):
    workspace.write(a=A)
    workspace.run()
    text = workspace.file.read_text().replace("\n", "\r\n")
    workspace.file.write_bytes(
        mark + text.encode("utf-8" if mark == codecs.BOM_UTF8 else "utf-16-le")
    )
    assert statuses(workspace.run()) == {"a": "cached"}


def test_a_check_makes_no_store(workspace):
    workspace.write(a=A, b=A | {"in": {"i": "a.x"}})
    assert workspace.ask("check", workspace.file)["steps"]["b"]["after"] == ["a"]
    assert not workspace.store_dir.exists()


@pytest.mark.parametrize("place", ["", "s3://", "s3:///prefix"])
def test_a_store_does_not_move_to_where_an_unset_variable_points(workspace, place, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    with pytest.raises(headrace.InvalidArgument, match="names no place"):
        workspace.do("store", "migrate", place)


def test_a_loop_of_links_is_no_place_for_a_store(workspace):
    (loop := workspace.folder / "loop").symlink_to("loop")
    for folder in (workspace.store_dir, loop):
        workspace.store_dir = folder
        with pytest.raises(headrace.Error, match="cannot use"):
            workspace.do("store", "migrate", loop)
