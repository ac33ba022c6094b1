"""Puts work in loops over chunks, to bound its memory and to hide its communication."""
