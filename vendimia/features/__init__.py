"""What a backbone makes of pictures, computed once and cached."""
