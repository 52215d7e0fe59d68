"""`/v1/completions`."""

from typing import Any

from opdock_llm.chat.rules import Rules
from opdock_llm.server import wire
from opdock_llm.server.errors import ApiError
from opdock_llm.server.exchange import Exchange
from opdock_llm.server.generation import GenerationParams, Piece
from opdock_llm.server.service import Service


class Completion(Exchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, request: wire.CompletionRequest) -> None:
        given: Any = request.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        self._prompts: list[str | list[int]] = given if several else [given]
        self._asked, self._texts = request, list[str]()
        if len(self._prompts) * request.n > wire.MAX_CHOICES:
            raise ApiError(400, f"a request may have at most {wire.MAX_CHOICES} choices", param="n")
        if request.echo and request.logprobs is not None:
            raise ApiError(400, "echo is not supported with logprobs", param="echo")
        super().__init__(service, request, len(self._prompts))

    def prepare(self) -> list[GenerationParams]:
        request, service, grammar = self._asked, self.service, None
        rules = Rules()
        if request.content_schema is not None:
            grammar = rules.grammar(rules.json(request.content_schema, strict=request.strict))
        elif request.content_pattern is not None:
            grammar = rules.grammar(rules.matching(request.content_pattern))
        prompts = list(map(self._tokens, self._prompts))
        params = service.generation_params(
            request, prompts, grammar=grammar, top_logprobs=request.logprobs, strip_space=False
        )
        for prompt in self._prompts:
            text = prompt if isinstance(prompt, str) else service.tokenizer.decode(prompt)
            self._texts += [text] * request.n
        return params

    def opening(self, index: int) -> list[dict[str, Any]]:
        return [self._choice(Piece(index, self._texts[index]))] if self._asked.echo else []

    def chunks(self, piece: Piece) -> list[dict[str, Any]]:
        return [self._choice(piece)] if piece.text or piece.scored or piece.end else []

    def whole(self, piece: Piece) -> dict[str, Any]:
        echo = self._texts[piece.index] if self._asked.echo else ""
        return self._choice(piece) | {"text": echo + piece.text}

    def _tokens(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        self.service.check_size(len(prompt), "prompt")
        add_special = self._asked.add_special_tokens
        return self.service.tokenizer.encode(prompt, add_special=add_special, parse_special=True)

    def _choice(self, piece: Piece) -> dict[str, Any]:
        logprobs = None if self._asked.logprobs is None else self._logprobs(piece)
        return {
            "index": piece.index,
            "text": piece.text,
            "logprobs": logprobs,
            "finish_reason": piece.end,
        }

    def _logprobs(self, piece: Piece) -> dict[str, Any]:
        return {
            "tokens": [self._name(each.token) for each in piece.scored],
            "token_logprobs": [each.logprob for each in piece.scored],
            "top_logprobs": [
                {self._name(id): x for id, x in [*each.top, (each.token, each.logprob)]}
                for each in piece.scored
            ],
            "text_offset": [len(self._texts[piece.index]) + each.offset for each in piece.scored],
        }

    def _name(self, token: int) -> str:
        data = self.service.spelled(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
