"""The one loop, and the one derivative rule. Nothing here knows which process or kernel it runs."""
