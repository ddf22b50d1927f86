"""What the commands print, save and draw."""
