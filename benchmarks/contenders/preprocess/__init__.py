"""The contenders for vocabularies and scaling."""
