#include <fstream>
#include <thread>

#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

/// Format 1, as released. Every later release must read this.
const std::string kHeader = "format,device,compiler,dtype,n,k,m_min,m_max,config,us";
const std::string kLine = "1,NVIDIA H200,NVRTC 13.0,e4m3,4096,512,9,16,sm90_skinny-16x64x512-swap,5.25";
const TuningRow kRow{"NVIDIA H200", "NVRTC 13.0", "e4m3", 4096, 512, 9, 16, "sm90_skinny-16x64x512-swap",
                     5.25};

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

TEST(TuningTable, ReadsATableHoweverItWasSaved) {
  const std::string clean = kHeader + "\n" + kLine + "\n";
  for (const std::string& text : {
           clean,
           kHeader + "\n" + kLine,
           "\xEF\xBB\xBF" + replaced(clean, "\n", "\r\n"),
           replaced(clean, "\n", "\r"),
           replaced(replaced(clean, ",", ";"), "5.25", "5,25"),
           replaced(clean, ",", "\t"),
           replaced(clean, ",", " , "),
           "Tuned on Tuesday,,\n\n" + replaced(clean, "\n", "\n,,,\n\n"),
           replaced(clean, "format,device", "FORMAT,\"Device\""),
           "note," + kHeader + "\nhello," + kLine,
           kHeader + "\n# a remark\n" + clean,
       }) {
    EXPECT_THAT(TuningTable::parse(text, "t").rows, testing::ElementsAre(kRow)) << text;
  }
}

TEST(TuningTable, NamesTheLineAndTheCause) {
  const auto error = [](const std::string& from, const std::string& to) {
    return error_of([&] { TuningTable::parse(replaced(kHeader + "\n\n" + kLine, from, to), "mine.csv"); });
  };
  EXPECT_THAT(error("1,NVIDIA", "2,NVIDIA"), HasSubstr("mine.csv, line 3: it has format 2"));
  EXPECT_THAT(error("4096", "4.096"),
              HasSubstr("n must be a whole number in plain digits, but it is '4.096'"));
  EXPECT_THAT(error(",5.25", ""), HasSubstr("the row ends before 'us'"));
  EXPECT_THAT(error(",9,", ",17,"), HasSubstr("m_min 17 is above m_max 16"));
  EXPECT_THAT(error("m_max", "most"), HasSubstr("no column 'm_max'"));
  EXPECT_THAT(error("format", "x"), HasSubstr("no header row"));
}

TEST(TuningTable, TextStaysText) {
  for (const char* name : {"a,b", "say \"hi\"", "two\nlines", "=1+1", "'=x", "'tis", "a;b"}) {
    TuningTable table{{kRow}};
    table.rows[0].device = name;
    EXPECT_EQ(TuningTable::parse(table.to_csv(), "t").rows, table.rows) << name;
    EXPECT_THAT(table.to_csv(), testing::Not(testing::ContainsRegex(",\"?=")));
  }
}

TEST(TuningTable, RecordingReplacesOnlyWhatItHides) {
  const TemporaryDirectory directory;
  const auto path = directory.path() / "table.csv";
  TuningRow wider = kRow;
  wider.m_min = 1;
  TuningRow other_shape = kRow;
  other_shape.k = 1024;
  for (const TuningRow& row : {kRow, other_shape, wider, kRow}) TuningTable::record(path, row);
  EXPECT_THAT(TuningTable::load(path).rows, testing::ElementsAre(other_shape, wider, kRow));
}

TEST(TuningTable, ConcurrentWritersLoseNoRows) {
  const TemporaryDirectory directory;
  const auto path = directory.path() / "table.csv";
  {
    std::vector<std::jthread> writers(8);
    TuningRow row = kRow;
    for (std::jthread& writer : writers) {
      ++row.n;
      writer = std::jthread([&path, row] { TuningTable::record(path, row); });
    }
  }
  EXPECT_EQ(TuningTable::load(path).rows.size(), 8);
}

TEST(TuningTable, AnotherKindOfFileIsNotOverwritten) {
  const TemporaryDirectory directory;
  const auto path = directory.path() / "notes.txt";
  std::ofstream(path) << "precious";
  EXPECT_THAT(error_of([&] { TuningTable::record(path, kRow); }), HasSubstr("no header row"));
  EXPECT_EQ(std::filesystem::file_size(path), 8);
}

TEST(TuningTable, AContextPrefersTheUsersRows) {
  const TemporaryDirectory directory;
  const auto path = directory.path() / "table.csv";
  TuningRow row = kRow;
  row.k = 4096;
  row.config = "sm90_persistent-256x8x128-stages2";
  TuningTable::record(path, row);
  const Context context({.device = "cpu", .tuning_table = path});
  const Problem problem = Problem::packed(12, 4096, 4096, DType::e4m3, DType::bf16);
  EXPECT_EQ(name_of(plan(problem, target("h200"), context.tuning()).config), row.config);
}

}  // namespace
}  // namespace matmux::test
