"""The flags that say which vision tower to load, and how large its images are."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from opdock_llm.commands.groups import note, panel
from opdock_llm.commands.moot import moot
from opdock_llm.commands.variables import switch

_TITLE = "Images"
_flag = panel(_TITLE)


@dataclass(frozen=True, kw_only=True)
class ImageFlags:
    mmproj: Annotated[
        str | None,
        _flag(
            "--mmproj",
            "-mm",
            envvar="LLAMA_ARG_MMPROJ",
            metavar="FILE",
            help="The vision tower. By default, a folder's own.",
        ),
    ] = None
    use_mmproj: Annotated[
        bool,
        switch(
            "--mmproj-auto/--no-mmproj",
            " /--no-mmproj-auto",
            envvar="LLAMA_ARG_MMPROJ_AUTO",
            opposite="LLAMA_ARG_NO_MMPROJ",
            help="Whether to load a vision tower.",
            rich_help_panel=_TITLE,
        ),
    ] = True
    image_min_tokens: Annotated[
        int | None,
        _flag(
            "--image-min-tokens",
            envvar="LLAMA_ARG_IMAGE_MIN_TOKENS",
            metavar="N",
            min=1,
            help="Smaller images are scaled up.",
        ),
    ] = None
    image_max_tokens: Annotated[
        int | None,
        _flag(
            "--image-max-tokens",
            envvar="LLAMA_ARG_IMAGE_MAX_TOKENS",
            metavar="N",
            min=1,
            help="Larger images are scaled down.",
        ),
    ] = None
    mmproj_offload: Annotated[
        bool,
        moot("--mmproj-offload", "--no-mmproj-offload", why="the tower is on the first device"),
    ] = False

    def for_text(self) -> Self:
        """No image will come, so a folder's own tower is left out. A named one is still checked."""
        return replace(self, use_mmproj=self.use_mmproj and self.mmproj is not None)

    @property
    def projector(self) -> str | bool:
        if not self.use_mmproj and self.mmproj is not None:
            note("--mmproj: no effect, as --no-mmproj is given")
        return self.use_mmproj and (self.mmproj is None or self.mmproj)
