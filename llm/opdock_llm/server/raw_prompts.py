"""The tokens of prompts that go through no template."""

from opdock_llm.server.request import RawPrompt, RawPrompts
from opdock_llm.server.service import Service


def encode_raw(service: Service, given: RawPrompts) -> list[list[int]]:
    vocabulary = service.vocabulary

    def encoded(prompt: RawPrompt) -> list[int]:
        service.check_size(sum(len(x) for x in prompt if isinstance(x, str)), given.param)
        split = (vocabulary.controls.split(x) if isinstance(x, str) else [x] for x in prompt)
        add = given.add_special and bool(prompt) and isinstance(prompt[0], str)
        parts = (part for each in split for part in each)
        return vocabulary.encode(parts, add_bos=add, add_eos=add)

    return list(map(encoded, given.prompts))
