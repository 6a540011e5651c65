"""Lists, reads, writes and deletes files on file systems and object stores."""
