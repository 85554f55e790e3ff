"""Answer requests with the champion, whichever version that is."""
