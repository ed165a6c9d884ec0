"""The manual's commands, profiles and links."""

import re
import shlex

import pytest
import typer
from docs.pages import FENCE, PAGES, ROOT, blocks

from sparsesync.__main__ import app
from sparsesync.control.profile import load_profile


def shell_lines():
    for page, text in blocks("sh", "bash", "console"):
        lines = text.replace("\\\n", " ").splitlines()
        if text.startswith("$ "):
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        yield from ((page, shlex.split(line, comments=True)) for line in lines)


COMMANDS = [
    pytest.param(words[words.index("sparsesync") + 1 :], id=page)
    for page, words in shell_lines()
    if "sparsesync" in words
]


@pytest.mark.parametrize("arguments", COMMANDS)
def test_a_command_parses(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands") and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    # This converts every value and raises on a wrong one, but runs nothing.
    assert command.make_context("sparsesync", list(arguments)).args == []


def test_the_scripts_that_commands_name_exist():
    pattern = re.compile(r"(scripts|examples|tests|\.ci)/.+")
    named = {word for _, words in shell_lines() for word in words if pattern.fullmatch(word)}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(("page", "text"), blocks("toml"), ids=[p for p, _ in blocks("toml")])
def test_a_profile_loads(page, text, tmp_path):
    (path := tmp_path / "profile.toml").write_text(text)
    assert set(load_profile(path)) >= set(re.findall(r"^\[pools\.(\w+)]", text, re.M)) != set()


def anchors(page):
    headings = re.findall(r"^#+ (.+)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    broken, linked = [], set()
    for page in PAGES:
        for link in re.findall(r"]\((?!https?:)([^)\s]+)\)", FENCE.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            linked.add(target)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []
