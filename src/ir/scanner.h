#pragma once

#include <cctype>

#include "ir/math.h"

namespace hotpass {

/// Reads the tokens of the text IR. Each reader skips blanks and comments first.
class Scanner {
public:
  explicit Scanner(std::string_view text, char comment = '#') : text_(text), comment_(comment) {}

  int line() const { return line_; }

  /// The next character, or 0 at the end.
  char peek() {
    for (bool comment = false; at_ < text_.size(); ++at_) {
      char c = text_[at_];
      comment = c == comment_ || (comment && c != '\n');
      line_ += c == '\n' ? 1 : 0;
      if (!comment && std::isspace(static_cast<unsigned char>(c)) == 0) return c;
    }
    return 0;
  }
  bool at_end() { return peek() == 0 && at_ == text_.size(); }

  bool accept(std::string_view token) {
    peek();
    size_t end = at_ + token.size();
    if (text_.substr(at_, token.size()) != token) return false;
    if (is_word(token.back()) && end < text_.size() && is_word(text_[end])) return false;
    at_ = end;
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("expected '", token, "' before ", upcoming());
  }

  /// Accepts `word` only if no bracket follows, so that a mark is not taken for an operator.
  bool accept_mark(std::string_view word) {
    Scanner after = *this;
    if (!after.accept(word) || after.peek() == '(') return false;
    return accept(word);
  }

  std::string_view word() {
    peek();
    size_t start = at_;
    while (at_ < text_.size() && is_word(text_[at_])) ++at_;
    if (at_ == start) fail("expected a name before ", upcoming());
    return text_.substr(start, at_ - start);
  }

  Scalar number() {
    peek();
    const char* first = text_.data() + at_;
    const char* last = text_.data() + text_.size();
    int64_t whole = 0;
    double real = 0;
    auto as_whole = std::from_chars(first, last, whole);
    auto as_real = std::from_chars(first, last, real);
    bool is_whole = as_whole.ptr == as_real.ptr;
    if ((is_whole ? as_whole.ec : as_real.ec) != std::errc()) {
      fail("expected a number of at most 64 bits before ", upcoming());
    }
    at_ = as_real.ptr - text_.data();
    return is_whole ? Scalar(whole) : Scalar(real);
  }

  int64_t integer(int64_t least = -kUnbounded, int64_t most = kUnbounded) {
    Scalar value = number();
    const auto* whole = std::get_if<int64_t>(&value);
    if (whole == nullptr || *whole < least || *whole > most) {
      fail("expected an integer from ", least, " to ", most, " but got ", value);
    }
    return *whole;
  }

  std::string string() {
    expect("\"");
    std::string result;
    int lines = 0;
    for (; at_ < text_.size() && text_[at_] != '"'; ++at_) {
      bool escaped = text_[at_] == '\\' && at_ + 1 < text_.size();
      at_ += escaped ? 1 : 0;
      lines += text_[at_] == '\n' ? 1 : 0;
      result += escaped && text_[at_] == 'n' ? '\n' : text_[at_];
    }
    if (at_ == text_.size()) fail("a string has no end");
    ++at_;
    line_ += lines;
    return result;
  }

  /// Reads items, separated by commas, up to `close`.
  template <class Read> void list(std::string_view close, const Read& read) {
    if (accept(close)) return;
    read();
    while (accept(",")) read();
    expect(close);
  }

private:
  static bool is_word(char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.';
  }

  std::string upcoming() const {
    std::string shown(text_.substr(at_, 20));
    shown = shown.substr(0, shown.find('\n'));
    std::replace_if(shown.begin(), shown.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    return at_ == text_.size() ? "the end" : str('\'', shown, '\'');
  }

  std::string_view text_;
  char comment_;
  size_t at_ = 0;
  int line_ = 1;
};

} // namespace hotpass
