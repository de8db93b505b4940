import pytest
from jupyter_client.session import json_packer

from fabric_kernel.agent.kernel.large_text import quicker

FILLER = "naïve text " * 30_000


@pytest.mark.parametrize(
    "odd", ["", '\\n"\n\\', "".join(map(chr, range(200))), "\udc80", "😀\u2028", '"' * 10**6], ids=len
)
def test_large_text_is_packed_as_jupyter_packs_it(odd):
    for text in (FILLER + odd, odd + FILLER):
        bundle = {"text/html": text, "small": odd[:9], "text/plain": FILLER, "application/json": {"a": text}}
        for content in ({"name": "stdout", "text": text}, {"data": bundle, "metadata": {}}, {"data": text}):
            assert quicker(json_packer)(content) == json_packer(content)
