"""The flags that say which vision tower to load, and how large its images are."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from opdock_llm.commands.groups import note, panel
from opdock_llm.commands.moot import moot

_flag = panel("Images")


@dataclass(frozen=True, kw_only=True)
class ImageFlags:
    mmproj: Annotated[
        str | None,
        _flag(
            "--mmproj", "-mm", metavar="FILE", help="The vision tower. By default, a folder's own."
        ),
    ] = None
    no_mmproj: Annotated[
        bool, _flag("--no-mmproj", "--no-mmproj-auto", help="Load no vision tower.")
    ] = False
    image_min_tokens: Annotated[
        int | None,
        _flag("--image-min-tokens", metavar="N", min=1, help="Smaller images are scaled up."),
    ] = None
    image_max_tokens: Annotated[
        int | None,
        _flag("--image-max-tokens", metavar="N", min=1, help="Larger images are scaled down."),
    ] = None
    mmproj_offload: Annotated[
        bool,
        moot("--mmproj-offload", "--no-mmproj-offload", why="the tower is on the first device"),
    ] = False

    def for_text(self) -> Self:
        """No image will come, so a folder's own tower is left out. A named one is still checked."""
        return replace(self, no_mmproj=self.no_mmproj or self.mmproj is None)

    @property
    def projector(self) -> str | bool:
        if self.no_mmproj and self.mmproj is not None:
            note("--mmproj: no effect, as --no-mmproj is given")
        return not self.no_mmproj and (self.mmproj is None or self.mmproj)
