"""The backends that ship with graphdl. The engine finds them by entry point and never imports them."""
