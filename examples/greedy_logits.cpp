// The head of a language model, on the CPU, with plain lambdas: a map caps the logits softly and bans a
// token, and a sink keeps only each row's best. The logits themselves are never stored.
#include <cmath>
#include <cstdio>
#include <matmux/matmux.hpp>
#include <mutex>
#include <vector>

int main() try {
  constexpr int tokens = 4;
  constexpr int vocabulary = 50257;
  constexpr int hidden = 64;
  constexpr int banned = 1000;

  // Each embedding is a point on a helix, and each state is the embedding of the token that should win.
  std::vector<float> embeddings(std::size_t{vocabulary} * hidden);
  for (int i = 0; i < vocabulary * hidden; ++i) {
    const int word = i / hidden;
    const int pair = i % hidden / 2;
    const double angle = word * std::pow(0.73, pair);
    embeddings[i] = static_cast<float>(i % 2 == 0 ? std::cos(angle) : std::sin(angle));
  }
  const matmux::View table = matmux::view(embeddings.data(), vocabulary, hidden);
  const matmux::ConstView states{table.data, table.type, tokens, hidden, std::int64_t{banned} * hidden};

  struct Best {
    std::mutex mutex;
    std::pair<float, long long> logit_and_word{-INFINITY, 0};
  };
  std::vector<Best> best(tokens);
  matmux::matmul({nullptr, matmux::DType::f32, tokens, vocabulary}, states, table.transposed(),
                 matmux::Context({.device = "cpu"}), {}, matmux::map([](matmux::Index at, float v) {
                   return at.col == banned ? -INFINITY : 30 * std::tanh(v / 30);
                 }),
                 matmux::sink([&](matmux::Index at, auto v) {
                   const std::lock_guard lock(best[at.row].mutex);
                   for (int i = 0; i < v.size(); ++i)
                     best[at.row].logit_and_word = std::max(best[at.row].logit_and_word, {v[i], at.col + i});
                 }));

  bool is_right = true;
  for (int row = 0; row < tokens; ++row) {
    const long long word = best[row].logit_and_word.second;
    const int own = row * banned;
    std::printf("the state of word %d picks word %lld\n", own, word);
    is_right &= own == banned ? std::abs(word - banned) == 1 : word == own;
  }
  return is_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
