"""The kernel exp(-|x - y|²/2), in the forms that suit different sites."""
