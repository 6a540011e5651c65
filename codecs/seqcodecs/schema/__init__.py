"""Arrow types and schemas: inspecting, transforming and unifying them."""
