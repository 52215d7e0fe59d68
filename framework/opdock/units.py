"""Sizes as people read them."""


def format_bytes(size: int) -> str:
    value, unit = float(size), "B"
    for larger in "KiB", "MiB", "GiB", "TiB":
        if value < 1024:
            break
        value, unit = value / 1024, larger
    return f"{size} B" if unit == "B" else f"{value:.1f} {unit}"
