// Times an exported model beside fastText's library, one text at a time, for standalone.py.
// Arguments: rounds, the raw texts, fastText's cleaned texts, and its models. A text is a line.
#include <fasttext/fasttext.h>

#include <chrono>
#include <fstream>
#include <functional>
#include <iostream>
#include <sstream>

extern "C" int topics_predict(const char* utf8, size_t bytes, float* probabilities);

std::vector<std::string> lines_of(const char* path) {
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line + "\n");
  return lines;
}

// Prints the seconds for a text, and the class of each.
void run(const std::vector<std::string>& texts, const std::function<int(const std::string&)>& f) {
  std::vector<int> classes;
  const auto start = std::chrono::steady_clock::now();
  for (const std::string& text : texts) classes.push_back(f(text));
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::cout << seconds.count() / texts.size();
  for (int own : classes) std::cout << ' ' << own;
  std::cout << '\n';
}

int main(int count, char** arguments) {
  const auto raw = lines_of(arguments[2]), cleaned = lines_of(arguments[3]);
  std::vector<fasttext::FastText> peers(count - 4);
  for (int i = 4; i < count; ++i) peers[i - 4].loadModel(arguments[i]);
  float probabilities[4];
  std::istringstream stream;
  std::vector<std::pair<fasttext::real, std::string>> found;
  for (int round = std::stoi(arguments[1]); round--;) {
    run(raw, [&](auto& text) { return topics_predict(text.data(), text.size(), probabilities); });
    for (const auto& peer : peers) {
      run(cleaned, [&](auto& text) {
        stream.clear(), stream.str(text);
        peer.predictLine(stream, found, 1, 0);
        return found[0].second.back() - '0';
      });
    }
  }
}
