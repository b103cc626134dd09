"""What can be checked of the manual without running it. test_manual_examples.py runs it."""

import argparse
import fnmatch
import functools
import importlib
import json
import pkgutil
import re
import subprocess
import tomllib

import pytest
import yaml

from inferbus_cli import main
from inferbus_cli.settings.flags import add_flags
from inferbus_cli.settings.server import GatewaySettings, UpSettings, WorkerSettings
from inferbus_loadtest import bench
from inferbus_workers.tools.check.paths import check_path
from kit.containers import tool
from kit.manual import PAGES, ROOT, blocks_of, calls_in, inline_code_of, prose_of
from kit.repository import X_TO_Y

ALL_PAGES = [*PAGES, *ROOT.glob("examples/*/README.md")]
OTHER_PROGRAMS_FLAGS = {"--build", "--build-arg", "--find-links", "--no-index"}

each_page = pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def each_block(*languages):
    blocks = [block for page in ALL_PAGES for block in blocks_of(page) if block.language in languages]
    return pytest.mark.parametrize("block", blocks, ids=lambda block: block.place)


def each_call_of(program):
    lines = {step.command for page in ALL_PAGES for block in blocks_of(page) for step in block.steps}
    lines |= {code for page in ALL_PAGES for code in inline_code_of(page)}
    return pytest.mark.parametrize("command", sorted(line for line in lines if re.search(rf"(^|[ (]){program} ", line)))


def with_subparsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from with_subparsers(each)


def parse(arguments, whole):
    parser = main._parser(arguments[0])
    if not whole:  # a sentence may name a command without its arguments
        for action in (action for each in with_subparsers(parser) for action in each._actions):
            action.required = False
    flags = parser.parse_args(["1" if word == "N" else word for word in arguments])
    if flags.command == "bench" and flags.name:
        parser_of_benchmark(flags.name).parse_args(flags.flags)


def parser_of_benchmark(name):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--json", action="store_true")
    add_flags(parser, importlib.import_module(f"{bench.__name__}.{name}").Settings)
    return parser


@functools.cache
def every_flag():
    parsers = [each for tool in main._TOOLS for each in with_subparsers(main._parser(tool))]
    parsers += [parser_of_benchmark(each.name) for each in pkgutil.iter_modules(bench.__path__) if not each.ispkg]
    return {flag for each in parsers for flag in each._option_string_actions}


@functools.cache
def source():
    folders = ("shared", "gateway", "workers", "loadtest", "cli")
    return "\n".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_fits_two_screens_and_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert len(readme.splitlines()) <= 70
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_page_of_settings_has_every_flag_and_no_other():
    listed = re.findall(r"^\| `--([\w-]+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    settings = {name for kind in (UpSettings, GatewaySettings, WorkerSettings) for name in kind.model_fields}
    assert {flag.replace("-", "_") for flag in listed} == settings


@each_page
def test_links_lead_to_a_file_and_its_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        file = page.parent / target if target else page
        assert file.exists() and (not anchor or anchor in anchors_of(file)), f"{target}#{anchor}"


@each_page
def test_the_files_that_it_names_are_there(page):
    paths = re.findall(r"(?<![\w/.])(?:cli|deploy|examples|gateway|scripts|shared|tests)/[\w./-]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_every_block_is_of_a_kind_that_is_checked(page):
    assert not re.search(r"```|~~~|\n\n {4}", prose_of(page))
    for block in blocks_of(page):
        is_diagram = "─" in block.text
        assert is_diagram or block.language in ("console", "json", "protobuf", "python", "sh", "text", "toml"), block


@each_block("sh", "console")
def test_shell_is_well_formed_and_inferbus_takes_its_arguments(block):
    assert block.steps
    for command, _ in block.steps:
        subprocess.run(["bash", "-n", "-c", command], check=True)
        for arguments in calls_in(command, "inferbus"):
            parse(arguments, whole=True)


@each_block("python", "json", "toml")
def test_programs_and_data_parse(block):
    readers = {"python": lambda text: compile(text, block.place, "exec"), "json": json.loads, "toml": tomllib.loads}
    assert readers[block.language](block.text)


@each_block("protobuf")
def test_configs_pass_the_check(block, tmp_path):
    rest = "" if block.file else f'backend: "onnxruntime"\n{X_TO_Y}'
    (config := tmp_path / "config.pbtxt").write_text(rest + block.text)
    harmless = "only equal shapes share a batch|each request runs alone|were not checked"
    assert [finding for finding in check_path(config) if not re.search(harmless, finding.message)] == []


@each_block("text")
def test_sample_output_has_the_products_words(block):
    if "─" not in block.text:
        phrases = re.findall(r"\b[a-z]+(?: [a-z]+)+\b", block.text) + re.findall(r'"(\w+)":', block.text)
        assert phrases and [phrase for phrase in phrases if phrase.removeprefix("is ") not in source()] == []


@each_page
def test_commands_and_flags_in_the_text_exist(page):
    for code in inline_code_of(page):
        if code.startswith("--"):
            for flag in set(re.findall(r"(?:^| )(--[\w*-]+)", code)) - OTHER_PROGRAMS_FLAGS:
                assert fnmatch.filter(every_flag(), flag), flag
        elif re.search(r"\binferbus [a-z]", code) and "NAME --help" not in code:
            for arguments in calls_in(code, "inferbus"):
                parse(arguments, whole=False)


def test_the_extras_that_it_installs_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = re.findall(r"(?:\binferbus|'\.)\[([\w,-]+)\]", "".join(page.read_text() for page in ALL_PAGES))
    assert {extra for each in named for extra in each.split(",")} - extras.keys() == set()


@each_call_of("make")
def test_make_knows_the_target(command):
    (arguments,) = calls_in(command, "make")
    subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)


@each_call_of("docker compose")
def test_compose_has_the_services_profiles_and_variables(command):
    text = (ROOT / "compose.yaml").read_text()
    services = yaml.safe_load(text)["services"]
    profiles = {profile for service in services.values() for profile in service.get("profiles", ())}
    assert set(re.findall(r"(?:--scale|compose (?:run|exec|ps)(?: -v \S+| -\S+)*) (\w+)", command)) <= services.keys()
    assert set(re.findall(r"--profile (\w+)", command)) <= profiles
    assert all(f"${{{variable}" in text for variable in re.findall(r"^([A-Z_]+)=", command))


@each_call_of("helm (?:install|upgrade)")
def test_helm_renders_the_release(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    ((_, *arguments),) = calls_in(command, "helm")
    assert "kind: Deployment" in tool("helm", "template", *(w for w in arguments if w != "--reuse-values")).stdout
