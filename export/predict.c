/* Runs a SavedModel's serving_default signature through libtensorflow, with no Python.
 *
 *   predict FOLDER STEPS FEATURES < numbers
 *
 * The model has one float32 input and one output. One sequence is read, step by step, and the
 * output's values are printed one to a line.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorflow/c/c_api.h>

static void require(int holds, const char *message) {
  if (holds) return;
  fprintf(stderr, "predict: %s\n", message);
  exit(1);
}

/* The C API gives signatures only as protocol buffer bytes, and this much reads them. */
typedef struct { const unsigned char *at, *end; } Bytes;

static size_t varint(Bytes *bytes) {
  size_t value = 0;
  for (int shift = 0; bytes->at < bytes->end && shift < 64; shift += 7) {
    value |= (size_t)(*bytes->at & 127) << shift;
    if (*bytes->at++ < 128) break;
  }
  return value;
}

/* Moves past the message's next field with this number, and returns its contents. */
static Bytes next_field(Bytes *message, size_t number) {
  while (message->at < message->end) {
    size_t tag = varint(message), value = varint(message);
    if (tag % 8 != 2) continue; /* The other fields of these messages are integers. */
    Bytes contents = {message->at, message->at + value};
    message->at = contents.end;
    if (tag / 8 == number) return contents;
  }
  require(0, "the folder has no serving_default signature");
  return *message;
}

static Bytes field(Bytes message, size_t number) { return next_field(&message, number); }

enum { SIGNATURES = 5, KEY = 1, VALUE = 2, INPUTS = 1, OUTPUTS = 2, TENSOR_NAME = 1 };

static TF_Output tensor_of(TF_Graph *graph, Bytes meta, size_t side) {
  for (;;) {
    Bytes entry = next_field(&meta, SIGNATURES), key = field(entry, KEY);
    if (key.end - key.at != 15 || memcmp(key.at, "serving_default", 15)) continue;
    Bytes name = field(field(field(field(entry, VALUE), side), VALUE), TENSOR_NAME);
    char text[512];
    snprintf(text, sizeof text, "%.*s", (int)(name.end - name.at), name.at);
    char *colon = strrchr(text, ':');
    require(colon != NULL, "expected a tensor name such as operation:0");
    *colon = 0;
    return (TF_Output){TF_GraphOperationByName(graph, text), atoi(colon + 1)};
  }
}

int main(int argc, char **argv) {
  require(argc == 4, "usage: predict FOLDER STEPS FEATURES < numbers");
  int64_t shape[] = {1, atoi(argv[2]), atoi(argv[3])}, count = shape[1] * shape[2];
  require(shape[1] > 0 && shape[2] > 0, "expected STEPS and FEATURES to be positive");

  TF_Status *status = TF_NewStatus();
  TF_Graph *graph = TF_NewGraph();
  TF_Buffer *meta = TF_NewBuffer();
  TF_SessionOptions *options = TF_NewSessionOptions();
  const char *tag = "serve";
  TF_Session *session =
      TF_LoadSessionFromSavedModel(options, NULL, argv[1], &tag, 1, graph, meta, status);
  require(TF_GetCode(status) == TF_OK, TF_Message(status));
  Bytes bytes = {meta->data, (const unsigned char *)meta->data + meta->length};
  TF_Output input = tensor_of(graph, bytes, INPUTS), output = tensor_of(graph, bytes, OUTPUTS);

  TF_Tensor *x = TF_AllocateTensor(TF_FLOAT, shape, 3, count * sizeof(float)), *y = NULL;
  for (int64_t i = 0; i < count; i++)
    require(scanf("%f", (float *)TF_TensorData(x) + i) == 1, "expected STEPS * FEATURES numbers");
  TF_SessionRun(session, NULL, &input, &x, 1, &output, &y, 1, NULL, 0, NULL, status);
  require(TF_GetCode(status) == TF_OK, TF_Message(status));
  require(TF_TensorType(y) == TF_FLOAT, "expected a float32 output");
  for (int64_t i = 0; i < TF_TensorElementCount(y); i++)
    printf("%.9g\n", ((float *)TF_TensorData(y))[i]);

  TF_DeleteTensor(x);
  TF_DeleteTensor(y);
  TF_DeleteSession(session, status);
  TF_DeleteSessionOptions(options);
  TF_DeleteBuffer(meta);
  TF_DeleteGraph(graph);
  TF_DeleteStatus(status);
  return 0;
}
