"""Whatever the manual names exists, and whatever is public is named."""

import dataclasses
import inspect
import re

import pytest

import strata
from strata.server import model_routes
from strata.server.monitoring import about
from strata.server.page import routes as page_routes
from strata.server.protocols import routes, tokens
from strata.server.service import Service
from strata.testbed.faults.schedule import KINDS
from tests.docs.manual import PAGES, ROOT, prose, spans

VARIABLE = re.compile(r"\bSTRATA_[A-Z_]*[A-Z]\b")


def links(page):
    """Each as a path and an anchor."""
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield ((ROOT / page).parent / name).resolve() if name else ROOT / page, anchor


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(str(path.relative_to(ROOT))))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def words(page):
    return set(re.findall(r"[\w-]+", " ".join(spans(page))))


def variables(*patterns):
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    return {name for path in paths for name in VARIABLE.findall(path.read_text())}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name}#{anchor}"
    named = re.findall(r"(?<![\w/.-])(?:strata|spirv|tests|tools)/[a-z_/]+(?:\.\w+)?(?=[`\s])", PAGES[page])
    assert {path for path in named if not (ROOT / path).exists()} == set()


def test_every_page_is_linked_from_another():
    linked = {path for page in PAGES for path, _ in links(page) if path != ROOT / page}
    assert {ROOT / page for page in PAGES} - linked <= {ROOT / "README.md"}


def test_variables():
    documented = set(VARIABLE.findall("\n".join(PAGES.values())))
    read = variables("strata/**/*.py")
    assert read - documented == set()
    assert documented - read - variables("tools/**/*.py", "tools/deploy/*", "tests/**/*.py") == set()


def test_routes():
    served_by = [
        route
        for module in (routes, model_routes, page_routes, about, tokens)
        for route in module.routes(Service())
    ]
    served = {
        (method, re.sub(r"\{.*\}", "NAME", route.path))
        for route in served_by
        for method in route.methods - {"HEAD"}
    }
    rows = re.findall(r"(?m)^\| `(GET|POST) (.*?) \|", PAGES["docs/server.md"])
    assert {(method, path) for method, paths in rows for path in re.findall(r"/[\w/-]*", paths)} == served


def test_the_librarys_names_options_and_fields():
    kinds = [getattr(strata, name) for name in strata.__all__]
    fields = {f.name for kind in kinds if dataclasses.is_dataclass(kind) for f in dataclasses.fields(kind)}
    methods = {name for name in vars(strata.Engine) if not name.startswith("_")}
    documented = words("docs/library.md")
    assert {*strata.__all__, *fields, *methods, *strata.Chat.__annotations__} - documented == set()
    flags = {word[2:].replace("-", "_") for word in words("docs/cli.md") if word.startswith("--")}
    assert inspect.signature(strata.Engine.open).parameters.keys() - flags - documented == set()


def test_faults():
    assert set(KINDS) - words("docs/failures.md") == set()
