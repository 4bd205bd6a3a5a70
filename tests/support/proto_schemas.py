"""Random Protobuf schemas, later versions of them, and messages, with protobuf as the reference."""

import base64
import itertools

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from headrace.connection.feed import WriterSchema
from tests.support.bodies import some_float, some_integer, some_text

_NESTED = (Field.TYPE_MESSAGE, Field.TYPE_GROUP)
_SCALARS = [each for each in Field.Type.values() if each not in _NESTED]
_KEYS = [Field.TYPE_STRING, Field.TYPE_SINT32, Field.TYPE_FIXED64, Field.TYPE_BOOL]
_WIDER = {
    Field.TYPE_INT32: Field.TYPE_INT64,
    Field.TYPE_UINT32: Field.TYPE_UINT64,
    Field.TYPE_SINT32: Field.TYPE_SINT64,
    Field.TYPE_STRING: Field.TYPE_BYTES,
}


def as_base64(file):
    return base64.b64encode(file.SerializeToString()).decode()


def writer_and_class(file, id_):
    pool = DescriptorPool()
    pool.Add(file)
    message = pool.FindMessageTypeByName(file.message_type[0].name)
    return WriterSchema(id_, as_base64(file), message_indexes=(0,)), GetMessageClass(message)


def _is_map(field):
    return field.message_type and field.message_type.GetOptions().map_entry


def expected_row(message):
    """Return what a parsed message should be in Arrow."""
    return {field.name: _expected(message, field) for field in message.DESCRIPTOR.fields}


def _expected(message, field):
    value = getattr(message, field.name)
    if _is_map(field):
        items = field.message_type.fields_by_name["value"]
        return {key: _expected_value(items, value[key]) for key in value}
    if field.is_repeated:
        return [_expected_value(field, each) for each in value]
    has_default = field.has_default_value and not field.containing_oneof
    if field.has_presence and not message.HasField(field.name) and not has_default:
        return None
    return _expected_value(field, value)


def _expected_value(field, value):
    if field.message_type:
        return expected_row(value) or True
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else str(value)
    return value


class Generator:
    def __init__(self, rng, *, closed_enums=True):
        self._rng, self._numbers = rng, itertools.count(1)
        self._syntax = rng.choice(["proto2", "proto3"])
        # Where protobuf hides a closed enum's unknown number, the decoder gives its digits.
        has_enums = closed_enums or self._syntax == "proto3"
        self._scalars = [each for each in _SCALARS if has_enums or each != Field.TYPE_ENUM]

    def file(self):
        file = FileDescriptorProto(name="event.proto", syntax=self._syntax)
        enum = file.enum_type.add(name="Kind")
        for name, number in {"NONE": 0, "ONE": 1, "MINUS": -7, "LARGE": 2**31 - 1}.items():
            enum.value.add(name=name, number=number)
        self._add_message(file, 0)
        return file

    def _add_message(self, file, depth):
        message = file.message_type.add(name=f"M{next(self._numbers)}")
        for _ in range(self._rng.randint(0, 4) if depth else self._rng.randint(1, 8)):
            self._add_field(file, message, depth)
        if self._rng.random() < 0.5:
            message.oneof_decl.add(name="choice")
            for _ in range(3):
                self._typed(file, self._new_field(message), depth).oneof_index = 0
        for field in message.field:
            if field.proto3_optional:
                field.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field.name}")
        return message

    def _new_field(self, message):
        count = next(self._numbers)
        number = self._rng.choice([count, count, 2**29 - count])
        return message.field.add(name=f"f{count}", number=number, label=Field.LABEL_OPTIONAL)

    def _typed(self, file, field, depth, *, groups=True):
        if depth < 3 and self._rng.random() < 0.3:
            is_group = groups and self._syntax == "proto2" and self._rng.random() < 0.3
            field.type = Field.TYPE_GROUP if is_group else Field.TYPE_MESSAGE
            field.type_name = f".{self._add_message(file, depth + 1).name}"
        else:
            field.type = self._rng.choice(self._scalars)
            if field.type == Field.TYPE_ENUM:
                field.type_name = ".Kind"
        return field

    def _add_field(self, file, message, depth):
        rng, field = self._rng, self._new_field(message)
        shape = rng.choice(["plain", "plain", "special", "repeated", "map"])
        if shape == "map":
            entry = message.nested_type.add(name=f"{field.name.upper()}Entry")
            entry.options.map_entry = True
            entry.field.add(name="key", number=1, label=field.label, type=rng.choice(_KEYS))
            value = entry.field.add(name="value", number=2, label=field.label)
            self._typed(file, value, depth, groups=False)
            field.type, field.type_name = Field.TYPE_MESSAGE, f".{message.name}.{entry.name}"
        else:
            self._typed(file, field, depth)
        if shape in ("repeated", "map"):
            field.label = Field.LABEL_REPEATED
            if field.type not in (*_NESTED, Field.TYPE_STRING, Field.TYPE_BYTES):
                field.options.packed = rng.random() < 0.5
        elif shape == "special" and self._syntax == "proto3":
            field.proto3_optional = True
        elif shape == "special" and field.type not in _NESTED:
            defaults = {Field.TYPE_BOOL: "true", Field.TYPE_ENUM: "MINUS"}
            field.default_value = defaults.get(field.type, "17")

    def evolve(self, older):
        """Return a later version, with fields renamed, widened, dropped and added."""
        rng, file = self._rng, FileDescriptorProto.FromString(older.SerializeToString())
        for message in list(file.message_type):
            for field in list(message.field):
                if field.type_name.endswith("Entry"):
                    continue
                if rng.random() < 0.2:
                    field.name = f"renamed{next(self._numbers)}"
                if rng.random() < 0.3:
                    field.type = _WIDER.get(field.type, field.type)
                if rng.random() < 0.15 and not field.HasField("oneof_index"):
                    message.field.remove(field)
            if rng.random() < 0.5 or not message.field:
                self._typed(file, self._new_field(message), 2)
        return file

    def fill(self, message):
        for field in message.DESCRIPTOR.fields:
            if self._rng.random() < 0.3:
                continue
            place, count = getattr(message, field.name), self._rng.choice([1, 3])
            if _is_map(field):
                keys, items = field.message_type.fields
                for key in (self._scalar(keys) for _ in range(count)):
                    if items.message_type:
                        self.fill(place[key])
                    else:
                        place[key] = self._scalar(items)
            elif field.is_repeated and field.message_type:
                for _ in range(count):
                    self.fill(place.add())
            elif field.is_repeated:
                place.extend(self._scalar(field) for _ in range(count))
            elif field.message_type:
                self.fill(place).SetInParent()
            else:
                setattr(message, field.name, self._scalar(field))
        return message

    def _scalar(self, field):
        rng, name = self._rng, Field.Type.Name(field.type).removeprefix("TYPE_")
        match name:
            case "ENUM":
                unknown = [] if self._syntax == "proto2" else [99, -1]
                return rng.choice([*field.enum_type.values_by_number, *unknown])
            case "BOOL":
                return rng.random() < 0.5
            case "STRING":
                return some_text(rng)
            case "BYTES":
                return rng.randbytes(rng.randrange(5))
            case "FLOAT" | "DOUBLE":
                return some_float(rng)
        return some_integer(rng, int(name[-2:]), signed=name.startswith(("INT", "S")))
