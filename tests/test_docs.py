"""The manual's examples run, its links lead somewhere, and its flags are the program's."""

import re
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
import typer.main

from lockstep import LLM, SamplingParams
from lockstep.cli import app
from lockstep.cli.vllm_flags import ADVICE
from lockstep.models.family import all_families
from lockstep.server import app as server_app
from support import oracle, tiny
from support.command import started
from support.manual import PAGES, ROOT, read, recipe
from support.oracle import SMOLLM
from support.serving import serve

COMMANDS = typer.main.get_command(app).commands
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
ADDRESS = re.compile(r"(?:(?<=://)[^/\s\"'),]+|\b(?:localhost|127\.0\.0\.1):\d+)")
# One server answers every example, so `lockstep serve` only leaves its arguments to be checked.
PRELUDE = f"""
set -euo pipefail
python() {{ "{sys.executable}" "$@"; }}
python3() {{ python "$@"; }}
curl() {{ command curl --silent --show-error --fail-with-body "$@"; }}
lockstep() {{
  if [ "$1" = serve ]; then printf '%s\\0' "$@" >"$(mktemp XXXXXX.serve)"
  else python -m lockstep "$@"; fi
}}
"""


def each_page(pages=PAGES):
    return pytest.mark.parametrize("path", pages, ids=lambda path: str(path.relative_to(ROOT)))


@pytest.fixture(scope="module")
def addresses():
    """Those of the shared server, by what the manual calls them."""
    arguments = ["--port", 0, "--stream-bind", "tcp://127.0.0.1:0", "--threads", 1]
    with started(SMOLLM, *arguments, drains_log=True) as (_, url, banner):
        http, stream = urlsplit(url).netloc, re.search(r"tcp://(\S+)", banner)[1]
        yield {"127.0.0.1:8000": http, "localhost:8000": http, "127.0.0.1:5555": stream}


@each_page([path for path in PAGES if any(block.is_run for block in read(path).blocks)])
def test_the_examples_run(path, addresses, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for block in read(path).blocks:
        place = f"{path.name}, line {block.line}"
        if "file" in block.notes:
            Path(block.notes["file"]).write_text(block.code)
        if not block.is_run:
            continue
        assert set(ADDRESS.findall(block.code)) <= addresses.keys(), f"{place} calls another host"
        code = ADDRESS.sub(lambda found: addresses[found[0]], block.code)
        if "tiny model" in block.notes:
            code = code.replace(SMOLLM, str(tiny_model("llama")))
        if block.language == "python":
            exec(compile(code, place, "exec"), {"__name__": "__main__"})
            assert capsys.readouterr().out.strip(), f"{place} prints nothing"
        else:
            run_shell(code.replace(".venv/bin/", ""), place)


@pytest.mark.parametrize(("answer", "verdict"), [('{"token_logprobs":[-1]}', True), ("", False)])
def test_the_first_demonstration_claims_nothing_without_a_server(tmp_path, answer, verdict):
    (code,) = [x.code for x in read(ROOT / "docs/start.md").blocks if "the same bits" in x.code]
    command = ["bash", "-c", f"curl() {{ echo '{answer}'; }}\n{code}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ("the same bits" in done.stdout) == verdict


def run_shell(code, place):
    done = subprocess.run(
        ["bash", "-c", PRELUDE + code],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, f"{place}: {done.stdout}{done.stderr}"
    for left in Path().glob("*.serve"):
        check_up_to_loading(left.read_text().split("\0")[:-1])
        left.unlink()


def check_up_to_loading(arguments):
    def stop(*_):
        raise InterruptedError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lockstep.server.starting.open_server", stop)
        patch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(InterruptedError):
            app(arguments, standalone_mode=False)


@each_page([*PAGES, ROOT / "CHANGELOG.md"])
def test_the_links_lead_somewhere(path):
    broken = []
    for link in map(urlsplit, read(path).links):
        target = (path.parent / link.path).resolve() if link.path else path
        is_there = target.exists() and (not link.fragment or link.fragment in read(target).anchors)
        if not (link.scheme or is_there):
            broken.append(link.geturl())
    assert broken == []


def test_the_index_lists_every_page():
    listed = {urlsplit(link).path for link in read(ROOT / "README.md").links}
    assert {path.relative_to(ROOT).as_posix() for path in PAGES} - listed == {"README.md"}


def flags_of(command):
    spellings = (x for option in command.params for x in (*option.opts, *option.secondary_opts))
    below = map(flags_of, getattr(command, "commands", {}).values())
    return {"--help", *filter(FLAG.fullmatch, spellings)}.union(*below)


def code_in(page):
    lines = (x for block in page.blocks for x in block.code.replace("\\\n", " ").splitlines())
    return [*page.spans, *lines]


def test_every_flag_is_documented():
    documented = set(FLAG.findall(" ".join(x for path in PAGES for x in code_in(read(path)))))
    assert set().union(*map(flags_of, COMMANDS.values())) - documented == set()
    assert ADVICE.keys() - set(read(ROOT / "docs/moving.md").spans) == set()


@each_page()
def test_every_documented_flag_exists(path):
    page = read(path)
    tools = [*ROOT.glob("benchmarks/**/*.py"), *filter(Path.is_file, ROOT.glob("scripts/*"))]
    tools.append(ROOT / "tests" / "conftest.py")
    known = set().union(
        *map(flags_of, [typer.main.get_command(app), *COMMANDS.values()]),
        *(FLAG.findall(tool.read_text()) for tool in tools),
        page.foreign_flags,
        ADVICE if path.name == "moving.md" else (),
    )
    unknown = {x for span in page.spans if span[0] == "-" for x in FLAG.findall(span)} - known
    for code in code_in(page):
        for name, rest in re.findall(rf"\blockstep ({'|'.join(COMMANDS)})\b([^|;&#]*)", code):
            unknown |= set(FLAG.findall(rest)) - flags_of(COMMANDS[name]) - page.foreign_flags
    assert unknown == set()


def test_every_documented_metric_exists(addresses):
    exported = requests.get(f"http://{addresses['127.0.0.1:8000']}/metrics", timeout=60).text
    names = {
        x for path in PAGES for x in read(path).spans if re.fullmatch(r"(lockstep|tgi)_\w+", x)
    }
    assert names
    assert names - set(re.findall(r"# TYPE (\w+)", exported)) == set()


def test_the_guide_to_the_code_names_real_files():
    folders = ["src", "csrc", "tests", "scripts"]
    files = [x.as_posix() for folder in folders for x in (ROOT / folder).rglob("*")]
    spans = read(ROOT / "docs/architecture.md").spans
    named = [x.rstrip("/") for x in spans if re.fullmatch(r"[a-z0-9_/]+(/|\.py|\.cpp|\.h)", x)]
    assert named
    missing = [x for x in named if not ((ROOT / x).exists() or x.startswith("build/"))]
    assert [x for x in missing if not any(file.endswith(f"/{x}") for file in files)] == []


def test_the_recipe_for_a_family_agrees_with_transformers(monkeypatch, tmp_path):
    monkeypatch.setitem(all_families(), "exaone4", *recipe("exaone4.py")["FAMILIES"])
    changes = {"model_type": "exaone4", "sliding_window": 9, "sliding_window_pattern": 2}
    folder, ids = tiny.save("llama", tmp_path, changes), tiny.token_ids(0, 50)
    with LLM(folder, activations="f32", kv_dtype="f32") as llm:
        (scores,) = llm.score(ids)
    assert oracle.errors(oracle.load(folder), ids, scores.logprobs[1:]).max() < oracle.ROUNDING


def test_the_recipe_for_a_dialect_gives_the_engines_answer(monkeypatch, tiny_model, llm):
    routes = recipe("plain.py")["ROUTES"]
    monkeypatch.setitem(server_app._GROUPS, "Plain", routes)
    (expected,) = llm.generate("The tide", SamplingParams(max_tokens=9, seed=7))
    with serve(tiny_model("llama")) as server:
        answer = server.post("/plain", text="The tide", length=9, seed=7)
        assert server.post("/plain", text="The tide", length=tiny.CONTEXT).status_code == 422
    assert answer.json() == {"text": expected.text}
