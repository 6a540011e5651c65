"""Protobuf's own classes for Example and SequenceExample, made without importing TensorFlow."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_file = descriptor_pb2.FileDescriptorProto(name="records.proto", package="tensorflow", syntax="proto3")


def _describe(message, fields, label=_Field.LABEL_OPTIONAL, **more):
    for number, (name, type_) in enumerate(fields.items(), 1):
        typed = {"type_name": f".tensorflow.{type_}"} if isinstance(type_, str) else {"type": type_}
        message.field.add(name=name, number=number, label=label, **typed, **more)
    return message


def _message(name, fields, label=_Field.LABEL_OPTIONAL, **more):
    return _describe(_file.message_type.add(name=name), fields, label, **more)


def _map(name, field, value):
    entry = _message(name, {field: f"{name}.{value}Entry"}, _Field.LABEL_REPEATED).nested_type.add(name=f"{value}Entry")
    _describe(entry, {"key": _Field.TYPE_STRING, "value": value}).options.map_entry = True


_message("BytesList", {"value": _Field.TYPE_BYTES}, _Field.LABEL_REPEATED)
_message("FloatList", {"value": _Field.TYPE_FLOAT}, _Field.LABEL_REPEATED)
_message("Int64List", {"value": _Field.TYPE_INT64}, _Field.LABEL_REPEATED)
_kinds = {"bytes_list": "BytesList", "float_list": "FloatList", "int64_list": "Int64List"}
_message("Feature", _kinds, oneof_index=0).oneof_decl.add(name="kind")
_message("FeatureList", {"feature": "Feature"}, _Field.LABEL_REPEATED)
_map("Features", "feature", "Feature")
_map("FeatureLists", "feature_list", "FeatureList")
_message("Example", {"features": "Features"})
_message("SequenceExample", {"context": "Features", "feature_lists": "FeatureLists"})

_pool = descriptor_pool.DescriptorPool()
_pool.Add(_file)
Example, SequenceExample, Feature, Features, FeatureList, FeatureLists = (
    message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"tensorflow.{name}"))
    for name in ("Example", "SequenceExample", "Feature", "Features", "FeatureList", "FeatureLists")
)
