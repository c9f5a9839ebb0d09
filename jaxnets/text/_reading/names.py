"""The names that people commonly give to columns of texts and labels."""

import re
import unicodedata

TEXT, LABEL = "text", "label"  # these two win over all the others
HEADINGS = {"title", "subject", "headline", "heading", "summary", "titel", "titre", "betreff"}
BODIES = {
    *("text", "body", "content", "description", "message", "sentence", "review", "comment"),
    *("tweet", "document", "abstract", "article", "question", "query", "utterance", "post"),
    *("feedback", "complaint", "narrative", "sms", "texte", "texto", "testo", "tekst", "текст"),
    *("文本", "内容", "本文", "テキスト"),
}
LABELS = {
    *("label", "class", "category", "categories", "target", "sentiment", "topic", "intent", "tag"),
    *("classindex", "polarity", "kategorie", "klasse", "classe", "clase", "catégorie", "categoría"),
    *("categoria", "etiqueta", "категория", "метка", "标签", "类别", "ラベル", "カテゴリ"),
}
KNOWN = HEADINGS | BODIES | LABELS
# A text with one of these names is usually judged together with another.
PAIRED = {"question", "query", "premise", "hypothesis", "context", "claim", "prompt", "sentence"}
PAIRED |= {"passage", "paragraph", "evidence"}
# Columns with these names, in this order, are the two texts of a pair.
COUPLES = {("first", "second"), ("premise", "hypothesis"), ("claim", "evidence")}
COUPLES |= {("query", other) for other in ("passage", "document")}
COUPLES |= {("question", other) for other in ("passage", "sentence", "paragraph", "context")}
SCORES = {"score", "rating", "similarity", "relatedness", "relevance", "valence", "arousal"}
SCORES |= {"price", "cost", "amount", "age", "duration", "hours", "minutes", "days"}
CLASSES = LABELS - {"label", "target", "sentiment", "polarity"}  # these never hold a score
# These say what the label is about, as in "the food was good, but not the service".
ASPECTS = {"aspect", "target", "entity", "term"}
# These name someone or something, however many words that takes.
NAMED_THINGS = {"name", "customer", "client", "company", "product", "author", "sender", "user"}
NAMED_THINGS |= {"address", "location", "department", "kunde", "firma", "produkt", "cliente"}
# These describe how a row was collected. `by` is the end of `created_by`.
BOOKKEEPING = {"annotator", "rater", "worker", "by", "project", "split", "fold", "version"}
ROW_NUMBERS = {"id", "idx", "index", "row"}


def squash(name: str) -> str:
    """Returns `name` without case, spaces or punctuation, for comparing names loosely."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\W_]+", "", folded) or folded.strip()


def stem(name: str) -> str:
    """Returns `name`, squashed, without what tells a pair's halves apart: `text_b`, `sentence2`."""
    ends = r"(?i:[\W_]*\d+|[\W_]+(a|b|one|two|pair|left|right))$|(?<=[a-z])[AB]$"
    return squash(re.sub(rf"{ends}|^(?i:first|second)[\W_]+", "", name[:100]))


def is_among(name: str, known: set[str]) -> bool:
    """Returns whether `name`, loosely compared, is in `known` or is the plural of one there."""
    return len(name) < 100 and not known.isdisjoint((squash(name), squash(name).removesuffix("s")))


def ends_among(name: str, known: set[str]) -> bool:
    """Returns whether `name` or its last word is in `known`: `review_text`, `TicketCategory`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:100]))
    return is_among(name, known) or (1 < len(words) <= 3 and is_among(words[-1], known))
