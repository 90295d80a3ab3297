import ast
import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import typer.main

from fp8kit import cli
from tests.public_api import pinned

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
ON_THE_HUB = re.compile("HuggingFaceTB/|sentence-transformers/")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return [code for found, code in FENCE.findall(page.read_text()) if found == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def quoted(page):
    return [" ".join(each.split()) for each in re.findall(r"`([^`]+)`", prose(page))]


def links(page):
    targets = re.findall(r"\]\(([^)]+)\)", prose(page))
    return [each for each in targets if not each.startswith("https://")]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(
            code,
            id=f"{page.name}-{number}",
            marks=[pytest.mark.download] * bool(ON_THE_HUB.search(code)),
        )
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"), 1)
    ],
)
def test_the_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if example.startswith("# torchrun"):  # as its only rank
        monkeypatch.setenv("WORLD_SIZE", "1")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        exec(example, {})
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads_somewhere(link)] == []


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    assert {page.relative_to(ROOT).as_posix() for page in manual} <= set(links(readme))


def test_the_commands_that_are_shown_parse():
    lines = [
        shlex.split(line, comments=True)
        for page in PAGES
        for code in blocks(page, "sh")
        for line in code.replace("\\\n", "").splitlines()
        if line.startswith("fp8kit ")
    ]
    assert lines
    for _, *words in lines:
        command = typer.main.get_command(cli.app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)


def test_the_commands_that_are_named_exist_with_their_flags():
    commands = {name for name in pinned() if name.startswith("fp8kit ")}
    known = commands | {name.rpartition(" ")[0] for name in commands}
    named = set()
    for text in (each for page in PAGES for each in quoted(page)):
        if command := re.match(r"fp8kit( [a-z]+\b(?![.-]))+", text):
            named |= {command[0], *(f"{command[0]}{flag}" for flag in re.findall(r" --\S+", text))}
    assert named
    assert {name for name in named - known if not name.endswith(" --help")} == set()


def arguments(signature):
    """Each argument with its default, in one spelling."""
    parsed = ast.parse(f"def f{signature.replace(', ...)', ')')}: pass").body[0].args
    return ast.unparse(parsed).split(", ")


def test_the_api_page_has_every_public_name_with_its_real_arguments():
    api = pinned()
    shown = dict(
        re.match(r"([\w.]*)(.*)", text).groups()
        for line in prose(ROOT / "docs" / "api.md").splitlines()
        if line.startswith("| `")
        for text in re.findall(r"`([^`]+)`", line.split(" | ")[0])
    )
    top_level = re.compile(r"fp8kit\.((?:nn\.|onnx\.|checkpoints\.)?\w+)")
    public = {found[1] for name in api if (found := top_level.fullmatch(name))}
    assert public - shown.keys() == {"nn", "onnx.backend"}  # which are modules

    for name, signature in shown.items():
        if signature.startswith("("):
            given, real = arguments(signature), arguments(api[f"fp8kit.{name}"])
            assert given == (real[: len(given)] if signature.endswith(", ...)") else real), name
