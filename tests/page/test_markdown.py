"""The tree that the page is given of a reply, and the process that makes it."""

import random
import re

import pytest

from strata.server.page import renderer
from strata.server.page.markdown import document
from tests.support.live_server import dictated_server

PIECES = [
    *(
        "# ",
        "- ",
        "1. ",
        "> ",
        "```py\n",
        "```\n",
        "\n",
        "\n\n",
        "    ",
        "*",
        "**",
        "`",
        "|",
        "|---|\n",
        "word",
        "\ufeff",
    ),
    *(
        "<script>",
        "<img src=x>",
        "[a](",
        "![a](",
        ")",
        "javascript:",
        "https://a.b/",
        "<",
        ">",
        "&#x6a;",
        "\0",
    ),
]
TAGS = r"h[1-6r]|p|[uo]l|li|blockquote|br|em|strong|s|code|a|span|figure|t(able|head|body|[rhd])"


def walk(nodes):
    for node in nodes:
        yield node
        if not isinstance(node, str):
            yield from walk(node[2:])


@pytest.mark.parametrize("seed", range(5))
def test_any_text_gives_known_tags_and_only_links_to_the_web(seed):
    dice = random.Random(seed)
    for _ in range(200):
        for node in walk(document("".join(dice.choices(PIECES, k=25)))["blocks"]):
            assert isinstance(node, str) or re.fullmatch(TAGS, node[0])
            assert isinstance(node, str) or node[0] != "a" or re.match("https?://|mailto:", node[1])


@pytest.mark.parametrize("language", ["python", "console", "diff", "json", "html", "no-such", "../../x", ""])
@pytest.mark.parametrize("code", ["", "\n\nif x:\n\treturn 'é'  \n", "\ufeff$ ls\n<a>"])
def test_highlighted_code_is_the_code(language, code):
    (figure,) = document(f"```{language}\n{code}\n```")["blocks"]
    assert "".join(node for node in walk(figure[2:]) if isinstance(node, str)) == code


def test_the_route_answers_survives_depth_and_has_a_deadline(tmp_path, monkeypatch):
    with dictated_server(tmp_path) as server:

        def ask(*texts):
            return server.http.post("/markdown", json={"texts": texts})

        assert ask("a\n\n*b*").json() == [
            {"blocks": [["p", "", "a"], ["p", "", ["em", "", "b"]]], "starts": 2}
        ]
        assert (
            ask("*" * 4000 + "a" + "*" * 4000, "> " * 3000, "**" * 200 + "a" + "**" * 200).status_code == 200
        )
        assert ask("a" * 1_000_001).status_code == 413
        with monkeypatch.context() as patch:
            patch.setattr(renderer, "SECONDS", 0.02)
            assert ask("- *a*\n" * 100_000).status_code == 503
        assert ask("c").json()[0]["blocks"] == [["p", "", "c"]]
