// Reads tokenizer.model, and encodes as Hugging Face's slow tokenizers do.
#include <sentencepiece_processor.h>

#include <algorithm>

#include "base/file.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/subword_model.h"
#include "text/tokenizer/utf8.h"

namespace lanner {
namespace {

using std::string_view_literals::operator""sv;

// Protocol Buffers merges a field that comes twice. This is normalizer_spec { add_dummy_prefix: false }.
constexpr std::string_view kNoDummyPrefix = "\x1A\x02\x18\x00"sv;

// InternLM2 has a piece that is one NUL, which newer SentencePiece releases refuse. It is loaded as a byte
// that no text contains.
constexpr char kHiddenNul = '\xFF';

void hide_nul_piece(std::string& model) {
  // A piece's message, without and with a type: its size, the one-byte text, and the tag of the score.
  for (const std::string_view start : {"\x0A\x08\x0A\x01\x00\x15"sv, "\x0A\x0A\x0A\x01\x00\x15"sv}) {
    if (const size_t at = model.find(start); at != std::string::npos) model[at + 4] = kHiddenNul;
  }
}

// A printing ASCII character, which no normalization turns into a space.
bool is_visible(char byte) { return byte > ' ' && byte < '\x7F'; }

bool spans_words(std::string_view piece) {
  for (size_t at = piece.find(kSpaceMark, 1); at != std::string::npos; at = piece.find(kSpaceMark, at + 1)) {
    if (is_visible(piece[at - 1])) return true;
  }
  return false;
}

// SentencePiece slows down on long texts. A chunk ends before a lone space between words.
size_t chunk_size(std::string_view text) {
  constexpr size_t kLeastSize = 100;
  for (size_t at = kLeastSize; at + 1 < text.size(); ++at) {
    if (text[at] == ' ' && is_visible(text[at - 1]) && is_visible(text[at + 1])) return at;
  }
  return text.size();
}

class SentencePieceModel final : public SubwordModel {
 public:
  SentencePieceModel(std::string model, const TokenizerSettings& settings) {
    hide_nul_piece(model);
    load(model);
    read_pieces();
    const bool model_prefixes = starts_with_mark("a");
    // Only Llama's class has these settings. The others leave the prefix to the model.
    const bool llama = settings.family == "Llama" || settings.family.empty();
    const bool legacy = !llama || settings.legacy;
    bool prefixes = model_prefixes;
    if (llama && settings.add_prefix_space)
      prefixes = *settings.add_prefix_space && (model_prefixes || !legacy);
    prefixes_first_text_ = prefixes && !legacy;
    if (model_prefixes && !(prefixes && legacy)) load(model.append(kNoDummyPrefix));
    prefixes_every_text_ = starts_with_mark("a");
    cuts_between_words_ = !pieces_span_words_ && starts_with_mark(" a");
    traits_.strips_leading_space = prefixes;
    traits_.follows_add_bos_token = true;
    traits_.adds_bos_by_default = true;
  }

  const Vocabulary& vocabulary() const override { return vocabulary_; }

  TextSink encoder(std::vector<TokenId>& out) const override {
    return [this, &out](std::string_view text, bool at_start) {
      std::string chunk(prefixes_first_text_ && at_start ? kSpaceMark : "");
      while (!text.empty()) {
        const size_t size = cuts_between_words_ ? chunk_size(text) : text.size();
        encode_chunk(chunk.append(text.substr(0, size)), out);
        chunk.clear();
        // The next chunk's own prefix stands for the space at the cut.
        text.remove_prefix(std::min(size + (prefixes_every_text_ ? 1 : 0), text.size()));
      }
    };
  }

  std::string bytes_of(std::string_view spelling) const override {
    const auto byte = fallback_byte(spelling);
    return byte ? std::string(1, *byte) : space_mark_.replace(spelling, " ");
  }

 private:
  void load(const std::string& model) {
    constexpr std::string_view kDamaged = "not a SentencePiece model, or cut short or damaged";
    try {
      if (processor_.LoadFromSerializedProto(model).ok()) return;
    } catch (const std::exception& error) {  // from its trie, which has no status to return
      fail(ErrorKind::kBadFile, "{}: {}", kDamaged, error.what());
    }
    fail(ErrorKind::kBadFile, "{}", kDamaged);
  }

  bool starts_with_mark(std::string_view text) const {
    const std::vector<std::string> pieces = processor_.EncodeAsPieces(text);
    return !pieces.empty() && pieces[0].starts_with(kSpaceMark);
  }

  void encode_chunk(std::string_view chunk, std::vector<TokenId>& out) const {
    std::vector<int> ids;
    const auto status = processor_.Encode(chunk, &ids);
    if (!status.ok())
      fail(ErrorKind::kBadFile, "tokenizer.model cannot encode a text: {}", status.ToString());
    if (nul_piece_ && nul_byte_) std::ranges::replace(ids, *nul_byte_, *nul_piece_);
    out.insert(out.end(), ids.begin(), ids.end());
  }

  void read_pieces() {
    vocabulary_ = Vocabulary(processor_.GetPieceSize());
    for (TokenId id = 0; id < processor_.GetPieceSize(); ++id) {
      const std::string_view piece = processor_.IdToPiece(id);
      if (piece.size() == 1 && piece[0] == kHiddenNul) nul_piece_ = id;
      vocabulary_.add(id == nul_piece_ ? "\0"sv : piece, checked_token_id(id));
      pieces_span_words_ = pieces_span_words_ || spans_words(piece);
      if (processor_.IsControl(id) || processor_.IsUnknown(id)) traits_.control_tokens.push_back(id);
    }
    nul_byte_ = vocabulary_.find(fallback_spelling('\0'));
  }

  sentencepiece::SentencePieceProcessor processor_;
  Vocabulary vocabulary_{0};
  Pattern space_mark_ = Pattern::literal(kSpaceMark);
  bool prefixes_first_text_ = false;
  bool prefixes_every_text_ = false;
  bool pieces_span_words_ = false;
  bool cuts_between_words_ = false;
  std::optional<TokenId> nul_piece_;
  std::optional<TokenId> nul_byte_;
};

}  // namespace

std::unique_ptr<SubwordModel> read_sentencepiece(const std::filesystem::path& file,
                                                 const TokenizerSettings& settings) {
  std::string model = read_file(file);
  return interpreting(file, [&] {
    constexpr std::array kFamilies{""sv,          "Llama"sv,     "Gemma"sv, "InternLM"sv,
                                   "InternLM2"sv, "InternLM3"sv, "Yi"sv};
    if (std::ranges::find(kFamilies, settings.family) == kFamilies.end()) {
      fail(ErrorKind::kUnsupported, "the tokenizer_class {}Tokenizer is not supported without tokenizer.json",
           settings.family);
    }
    return std::make_unique<SentencePieceModel>(std::move(model), settings);
  });
}

}  // namespace lanner
