/* Adding a batch of a trace's events to columns. `Router.add_in_python` in event_routes.py is the reference.
 *
 * This reads only the values that profilers usually write. For any other, it calls the route's function in Python,
 * which alone decides that an event is damaged. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

/* The limits and marks of event_fields.py. */
#define NO_CONNECTION (-1)
#define ASCEND_NONE 0xFFFFFFFFLL
#define NO_LINK (1LL << 62)
#define LAST_MICROSECOND ((1LL << 62) / 1000 - 1)
#define LONGEST 1e12

enum { MAX_COLUMNS = 4, BLOCK = 512 };
typedef enum { READ_SPAN, READ_GPU_TASK, READ_UNMARKED, READ_LAUNCH, READ_FLOW, READERS } Reader;

/* The fields that make an event's kind come first. Those from TASK_TYPE to CONNECTION are of its arguments. */
enum { PH, CAT, PID, TID, NAME, TASK_TYPE, OLDER_TASK_TYPE, SUBTASK, CORRELATION, CONNECTION, TS, DUR, ID, ARGS };
enum { KIND_FIELDS = SUBTASK + 1, FIELDS = ARGS + 1 };
static const char *const FIELD_NAMES[FIELDS] = {"ph", "cat", "pid", "tid", "name", "task_type", "older_task_type",
                                                "subtask", "correlation", "connection_id", "ts", "dur", "id", "args"};
#define IS_ARGUMENT(field) (TASK_TYPE <= (field) && (field) <= CONNECTION)

typedef struct {
    PyObject *find, *recent, *readers, *odd_value_errors;
    PyTypeObject *event_type, *arguments_type;
    Py_ssize_t offsets[FIELDS];
} Router;

typedef union {
    int64_t whole;
    double real;
} Value;

/* Rows wait in a block, since a call of `array.append` for each value would take longer than all the rest. */
typedef struct {
    int count;
    PyObject *first_columns[BLOCK]; /* rows with the same first column share all columns */
    PyObject *columns[BLOCK];       /* owned */
    Value rows[BLOCK][MAX_COLUMNS];
} Block;

/* The fields of an event */

static int find_offsets(Router *router) {
    for (int field = 0; field < FIELDS; field++) {
        PyTypeObject *type = IS_ARGUMENT(field) ? router->arguments_type : router->event_type;
        PyObject *slot = PyObject_GetAttrString((PyObject *)type, FIELD_NAMES[field]);
        if (!slot) return -1;
        PyMemberDef *member = Py_IS_TYPE(slot, &PyMemberDescr_Type) ? ((PyMemberDescrObject *)slot)->d_member : NULL;
        router->offsets[field] = member && member->type == T_OBJECT_EX ? member->offset : 0;
        Py_DECREF(slot);
        if (!router->offsets[field]) return PyErr_Format(PyExc_TypeError, "%s is no slot", FIELD_NAMES[field]), -1;
    }
    return 0;
}

static inline PyObject *get_slot(PyObject *object, Py_ssize_t offset) {
    PyObject *value = object == Py_None ? NULL : *(PyObject **)((char *)object + offset);
    return value ? value : Py_None;
}

/* Borrows the references. */
static inline int get_fields(const Router *router, PyObject *event, PyObject **fields) {
    PyObject *arguments = Py_IS_TYPE(event, router->event_type) ? get_slot(event, router->offsets[ARGS]) : NULL;
    if (!arguments || (arguments != Py_None && !Py_IS_TYPE(arguments, router->arguments_type)))
        return PyErr_SetString(PyExc_TypeError, "not an Event"), -1;
    for (int field = 0; field < FIELDS; field++)
        fields[field] = get_slot(IS_ARGUMENT(field) ? arguments : event, router->offsets[field]);
    return 0;
}

static inline int is_ascii(PyObject *value) { return PyUnicode_CheckExact(value) && PyUnicode_IS_COMPACT_ASCII(value); }

/* The route of an event */

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 32;
}

/* Python's own hash of a text takes several times as long. A collision here costs only a call of `find`. */
static inline uint64_t hash_text(const uint8_t *text, Py_ssize_t length) {
    uint64_t hash = length, word = 0;
    if (length < 8) {
        for (Py_ssize_t i = 0; i < length; i++) word = word << 8 | text[i];
        return word;
    }
    for (Py_ssize_t i = 0; i < length - 8; i += 8) memcpy(&word, text + i, 8), hash = mix(hash, word);
    memcpy(&word, text + length - 8, 8);
    return mix(hash, word);
}

static inline uint64_t hash_kind(PyObject **fields) {
    uint64_t hash = 0;
    for (int field = 0; field < KIND_FIELDS; field++) {
        PyObject *value = fields[field];
        if (PyUnicode_CheckExact(value))
            hash = mix(hash, hash_text(PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value)));
        else if (PyLong_CheckExact(value))
            hash = mix(hash, PyLong_AsUnsignedLongLongMask(value));
    }
    return hash;
}

/* Lists and objects count as different from all others. */
static inline int is_same(PyObject *one, PyObject *other) {
    if (one == other) return 1;
    if (is_ascii(one) && is_ascii(other))
        return PyUnicode_GET_LENGTH(one) == PyUnicode_GET_LENGTH(other) &&
               !memcmp(PyUnicode_DATA(one), PyUnicode_DATA(other), PyUnicode_GET_LENGTH(one));
    return Py_TYPE(one) == Py_TYPE(other) && (PyLong_CheckExact(one) || PyUnicode_CheckExact(one)) &&
           PyObject_RichCompareBool(one, other, Py_EQ) == 1;
}

static int is_route(PyObject *route) {
    return PyTuple_Check(route) && PyTuple_GET_SIZE(route) == 3 && PyTuple_Check(PyTuple_GET_ITEM(route, 1)) &&
           PyTuple_GET_SIZE(PyTuple_GET_ITEM(route, 1)) <= MAX_COLUMNS && PyLong_Check(PyTuple_GET_ITEM(route, 2));
}

/* Returns a borrowed reference. An entry of `recent` holds the fields of a kind and then its route. */
static PyObject *find_route(const Router *router, PyObject *event, PyObject **fields) {
    const char *phase = is_ascii(fields[PH]) ? PyUnicode_DATA(fields[PH]) : "";
    if (*phase != 'X' && *phase != 'M') fields[NAME] = Py_None;
    Py_ssize_t place = (hash_kind(fields) >> 32) * PyList_GET_SIZE(router->recent) >> 32;
    PyObject *entry = PyList_GET_ITEM(router->recent, place);
    int field = 0;
    if (PyTuple_CheckExact(entry) && PyTuple_GET_SIZE(entry) == KIND_FIELDS + 1)
        while (field < KIND_FIELDS && is_same(fields[field], PyTuple_GET_ITEM(entry, field))) field++;
    if (field == KIND_FIELDS) return PyTuple_GET_ITEM(entry, KIND_FIELDS);

    PyObject *route = PyObject_CallOneArg(router->find, event);
    if (route && !is_route(route)) PyErr_SetString(PyExc_SystemError, "not a Route");
    if (PyErr_Occurred() || !(entry = PyTuple_New(KIND_FIELDS + 1))) {
        Py_XDECREF(route);
        return NULL;
    }
    for (field = 0; field < KIND_FIELDS; field++) PyTuple_SET_ITEM(entry, field, Py_NewRef(fields[field]));
    PyTuple_SET_ITEM(entry, KIND_FIELDS, route);
    return PyList_SetItem(router->recent, place, entry) ? NULL : route;
}

/* The values of an event. Each of these functions returns whether the value is a usual one, and has been converted. */

static inline int to_whole(PyObject *value, int64_t *whole) {
    int overflow;
    return PyLong_CheckExact(value) && (*whole = PyLong_AsLongLongAndOverflow(value, &overflow), !overflow);
}

static inline int is_digit(char character) { return '0' <= character && character <= '9'; }

static inline int text_to_moment(const char *text, Py_ssize_t length, Value *moment) {
    const char *at = text;
    int64_t whole = 0, fraction = 0;
    while (is_digit(*at) && whole <= LAST_MICROSECOND) whole = whole * 10 + (*at++ - '0');
    if (at == text || at - text > 19 || whole > LAST_MICROSECOND) return 0;
    if (*at == '.')
        for (int weight = 100; is_digit(*++at); weight /= 10) fraction += (*at - '0') * weight;
    moment->whole = whole * 1000 + fraction;
    return at == text + length;
}

static inline int to_moment(PyObject *value, Value *moment) {
    int64_t whole;
    if (PyFloat_CheckExact(value)) {
        double real = PyFloat_AS_DOUBLE(value);
        if (!(fabs(real) < LAST_MICROSECOND)) return 0;
        whole = (int64_t)real;
        moment->whole = whole * 1000 + llrint((real - whole) * 1000);
        return 1;
    }
    if (is_ascii(value)) return text_to_moment(PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value), moment);
    if (!to_whole(value, &whole) || whole < -LAST_MICROSECOND || whole > LAST_MICROSECOND) return 0;
    moment->whole = whole * 1000;
    return 1;
}

static inline int to_length(PyObject *value, Value *length) {
    int64_t whole;
    length->real = PyFloat_CheckExact(value) ? PyFloat_AS_DOUBLE(value) : to_whole(value, &whole) ? whole : -1;
    return 0 <= length->real && length->real < LONGEST;
}

static inline int to_link(PyObject *value, Value *link) {
    if (PyLong_CheckExact(value)) link->whole = PyObject_Hash(value);
    return PyLong_CheckExact(value);
}

static inline int to_connection(PyObject *value, Value *connection) {
    int64_t whole = NO_CONNECTION;
    if (PyLong_CheckExact(value) && !to_whole(value, &whole)) return 0;
    connection->whole = 0 <= whole && whole != ASCEND_NONE ? whole % (1LL << 31) : NO_CONNECTION;
    return 1;
}

/* Returns how many values it has read, or 0 if one of them is unusual. */
static inline int read_in_c(Reader reader, PyObject **fields, PyObject *name, Value *row) {
    if (reader == READERS || !to_moment(fields[TS], &row[0])) return 0;
    if (reader == READ_LAUNCH) return to_link(fields[CORRELATION], &row[1]) ? 2 : 0;
    if (reader == READ_FLOW) return to_link(fields[ID], &row[1]) ? 2 : 0;
    if (!to_length(fields[DUR], &row[1]) || !to_whole(name, &row[2].whole)) return 0;
    if (reader == READ_SPAN) return 3;
    if (reader == READ_UNMARKED) return to_connection(fields[CONNECTION], &row[3]) ? 4 : 0;
    row[3].whole = NO_LINK;
    return fields[CORRELATION] == Py_None || to_link(fields[CORRELATION], &row[3]) ? 4 : 0;
}

/* Returns how many values it has read, or -1 with an exception set. */
static int read_in_python(PyObject *read, PyObject *event, PyObject *name, Value *row) {
    PyObject *values = PyObject_CallFunctionObjArgs(read, event, name, NULL);
    if (!values) return -1;
    int count = 0;
    for (; PyTuple_Check(values) && count < Py_MIN(PyTuple_GET_SIZE(values), MAX_COLUMNS); count++) {
        PyObject *value = PyTuple_GET_ITEM(values, count);
        if (PyFloat_CheckExact(value))
            row[count].real = PyFloat_AS_DOUBLE(value);
        else
            row[count].whole = PyLong_AsLongLong(value);
    }
    Py_DECREF(values);
    return PyErr_Occurred() ? -1 : count;
}

/* The columns. These functions return 0, or -1 with an exception set. */

static int add_to_block(const Router *router, PyObject *event, PyObject **fields, Block *block) {
    PyObject *route = find_route(router, event, fields);
    if (!route) return -1;
    PyObject *read = PyTuple_GET_ITEM(route, 0), *columns = PyTuple_GET_ITEM(route, 1);
    if (read == Py_None) return 0;
    Reader reader = 0;
    while (reader < READERS && read != PyTuple_GET_ITEM(router->readers, reader)) reader++;
    Value *row = block->rows[block->count];
    int count = read_in_c(reader, fields, PyTuple_GET_ITEM(route, 2), row);
    if (!count && (count = read_in_python(read, event, PyTuple_GET_ITEM(route, 2), row)) <= 0) return count;
    if (count != PyTuple_GET_SIZE(columns)) return PyErr_SetString(PyExc_SystemError, "a row does not fit"), -1;
    block->first_columns[block->count] = PyTuple_GET_ITEM(columns, 0);
    block->columns[block->count++] = Py_NewRef(columns);
    return 0;
}

/* Appends the values at `place` in some of the block's rows to an array of the type "i", "q" or "d". */
static int extend_column(PyObject *column, const Block *block, const int *members, int count, int place) {
    Py_buffer view;
    if (PyObject_GetBuffer(column, &view, PyBUF_FORMAT)) return -1;
    Py_ssize_t size = view.itemsize == sizeof(int32_t) ? sizeof(int32_t) : sizeof(Value);
    PyBuffer_Release(&view);
    union {
        int32_t narrow[BLOCK];
        Value wide[BLOCK];
    } values;
    for (int i = 0; i < count; i++)
        if (size == sizeof(Value))
            values.wide[i] = block->rows[members[i]][place];
        else
            values.narrow[i] = (int32_t)block->rows[members[i]][place].whole;
    PyObject *result = PyObject_CallMethod(column, "frombytes", "y#", (char *)&values, count * size);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int write_block(Block *block) {
    for (int first = 0; first < block->count; first++) {
        PyObject *first_column = block->first_columns[first], *columns = block->columns[first];
        if (!first_column) continue;
        int members[BLOCK], count = 0;
        for (int i = first; i < block->count; i++)
            if (block->first_columns[i] == first_column) members[count++] = i, block->first_columns[i] = NULL;
        for (int place = 0; place < PyTuple_GET_SIZE(columns); place++)
            if (extend_column(PyTuple_GET_ITEM(columns, place), block, members, count, place)) return -1;
    }
    return 0;
}

static void clear_block(Block *block) {
    for (; block->count; block->count--) Py_DECREF(block->columns[block->count - 1]);
}

static int note_damage(const Router *router, PyObject *damaged, Py_ssize_t index) {
    if (!PyErr_ExceptionMatches(router->odd_value_errors)) return -1;
    PyErr_Clear();
    PyObject *number = PyLong_FromSsize_t(index);
    int status = number ? PyList_Append(damaged, number) : -1;
    Py_XDECREF(number);
    return status;
}

static int add_events(const Router *router, PyObject *events, Block *block, PyObject *damaged) {
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(events); index++) {
        PyObject *event = PyList_GET_ITEM(events, index), *fields[FIELDS];
        if (get_fields(router, event, fields)) return -1;
        if (add_to_block(router, event, fields, block) && note_damage(router, damaged, index)) return -1;
        if (block->count < BLOCK) continue;
        if (write_block(block)) return -1;
        clear_block(block);
    }
    return write_block(block);
}

static PyObject *add_in_c(PyObject *module, PyObject *args) {
    Router router;
    PyObject *events;
    if (!PyArg_ParseTuple(args, "O!OO!O!O!O!O", &PyList_Type, &events, &router.find, &PyList_Type, &router.recent,
                          &PyType_Type, &router.event_type, &PyType_Type, &router.arguments_type, &PyTuple_Type,
                          &router.readers, &router.odd_value_errors) ||
        find_offsets(&router))
        return NULL;
    if (!PyList_GET_SIZE(router.recent) || PyTuple_GET_SIZE(router.readers) != READERS)
        return PyErr_Format(PyExc_ValueError, "expected room for recent kinds, and %d readers", READERS);
    Block block;
    block.count = 0;
    PyObject *damaged = PyList_New(0);
    if (damaged && add_events(&router, events, &block, damaged)) Py_CLEAR(damaged);
    clear_block(&block);
    return damaged;
}

static PyMethodDef methods[] = {
    {"add_in_c", add_in_c, METH_VARARGS, "Add events to their columns, and return the indices of the damaged ones."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_event_routes", .m_methods = methods};

PyMODINIT_FUNC PyInit__event_routes(void) { return PyModuleDef_Init(&definition); }
