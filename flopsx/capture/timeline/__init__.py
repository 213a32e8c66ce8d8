"""Turns the extension's intervals of scopes and ops into the nested slices of a timeline."""
