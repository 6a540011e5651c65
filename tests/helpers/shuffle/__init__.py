"""What the tests of --shuffle share."""
