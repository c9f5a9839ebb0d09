/* Runs an exported model, which is compiled in as MODEL, for tests/text/test_standalone.py.
 *
 * Standard input has texts, each after its length in four bytes. Four threads answer them all, and
 * must agree. Each text has an allocation of its own, so that the sanitizer sees any read past it.
 */
#include MODEL
#include <pthread.h>
#include <stdio.h>

enum { THREADS = 4, MOST_TEXTS = 100000 };
static char *texts[MOST_TEXTS];
static uint32_t sizes[MOST_TEXTS];
static size_t total;

static void *answer_all(void *given) {
  float *out = given;
  size_t i;
  for (i = 0; i < total; i += 1 + READS_PAIRS, out += CLASSES + 1) {
#if READS_PAIRS
    out[CLASSES] = (float)model_predict(texts[i], sizes[i], texts[i + 1], sizes[i + 1], out);
#else
    out[CLASSES] = (float)model_predict(texts[i], sizes[i], out);
#endif
  }
  return given;
}

int main(void) {
  pthread_t threads[THREADS];
  size_t i, width;
  float *answers;
  for (; fread(sizes + total, 4, 1, stdin); ++total) {
    texts[total] = sizes[total] ? malloc(sizes[total]) : NULL;
    if (sizes[total] && !fread(texts[total], sizes[total], 1, stdin)) return 1;
  }
  width = total / (1 + READS_PAIRS) * (CLASSES + 1);
  answers = calloc(THREADS * width + 1, sizeof *answers);
  for (i = 0; i < THREADS; ++i) pthread_create(threads + i, NULL, answer_all, answers + i * width);
  for (i = 0; i < THREADS; ++i) {
    pthread_join(threads[i], NULL);
    if (memcmp(answers, answers + i * width, width * sizeof *answers)) return 2;
  }
  fwrite(answers, sizeof *answers, width, stdout);
  for (i = 0; i < (size_t)model_class_count; ++i) printf("%s%c", model_classes[i], 0);
  free(answers);
  return 0;
}
