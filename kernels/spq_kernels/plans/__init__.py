"""How each op runs on a given GPU: kernel variant, tile, fusion and launch options."""
