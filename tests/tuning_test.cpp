#include <fstream>
#include <iterator>
#include <thread>

#include "tests/fixtures.hpp"
#include "tools/problem_form.hpp"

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
           replaced(clean, " ", "\xC2\xA0"),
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

/// The text of a table after `row` is recorded in it.
std::string after_recording(const std::string& text, const TuningRow& row) {
  const TemporaryDirectory directory;
  const auto path = directory.path() / "table.csv";
  std::ofstream(path) << text;
  TuningTable::record(path, row);
  std::ifstream file(path);
  return {std::istreambuf_iterator(file), {}};
}

TEST(TuningTable, RecordingKeepsEveryOtherLineAsItWas) {
  const std::string other = replaced(kLine, "512,", "1024,");
  const std::string kept = "Tuned on \"Tuesday\n" + kHeader + ",note\n# old,\"slow\n" + other +
                           ",\"two\nlines, \"\"quoted\"\"\"\n\n" +
                           replaced(kLine, "e4m3", "e4m3-of-a-later-release") + ",=A1\n" + kLine + ",mine\n";
  EXPECT_EQ(TuningTable::parse(kept, "t").rows.size(), 3);
  EXPECT_EQ(after_recording(kept + kLine + ",\n# last", kRow), kept + "# last\n" + kLine + ",\n");
}

TEST(TuningTable, ANewRowFollowsTheTablesOwnForm) {
  const std::string header =
      "\xEF\xBB\xBF"
      "US;note;Format;device;compiler;dtype;n;k;m min;m max;config\r\n";
  EXPECT_EQ(after_recording(header, kRow),
            header + "5.25;;1;NVIDIA H200;NVRTC 13.0;e4m3;4096;512;9;16;sm90_skinny-16x64x512-swap\r\n");
}

TEST(TuningTable, AStrayQuoteNeverHidesARow) {
  const std::string start = kHeader + ",note\n" + kLine;
  EXPECT_EQ(TuningTable::parse(start + ",a 5\" disk\n" + kLine, "t").rows.size(), 2);
  for (const std::string& rest : {",\"slow\n" + kLine, ",\"slow\n" + kLine + ",fast\"\n" + kLine})
    EXPECT_THAT(error_of([&] { TuningTable::parse(start + rest, "t"); }), HasSubstr("line 2: a quote opens"));
}

TEST(TuningTable, JoinedTablesMayDifferInTheirColumns) {
  const std::string joined =
      kHeader + "\n" + kLine + "\nnote;" + replaced(kHeader + "\nx," + kLine, ",", ";");
  EXPECT_THAT(TuningTable::parse(joined, "t").rows, testing::ElementsAre(kRow, kRow));
}

TEST(TuningTable, ARowThatCouldNotBeReadBackIsNotWritten) {
  TuningRow row = kRow;
  row.config.clear();
  EXPECT_THAT(error_of([&] { after_recording(kHeader, row); }), HasSubstr("config is empty"));
}

TEST(TuningTable, FormatOneLoadsWholeAndItsKindsKeepTheirMeaning) {
  // As the first release wrote it, with the empty name that ROCm gave some chips, and a kind that came later.
  const TuningTable table = TuningTable::parse(R"(format,device,compiler,dtype,n,k,m_min,m_max,config,us
1,NVIDIA H200,NVRTC 13.0,e4m3,96,512,1,8,sm90_skinny-8x64x256-swap-split2-blocks2,8.56
1,NVIDIA H200,NVRTC 13.0,e4m3-block,96,512,1,8,sm90_skinny-16x64x512-swap,9.00
1,NVIDIA H200,NVRTC 13.0,bf16,96,512,1,2147483647,sm90_persistent-256x128x128-stages4-cluster1x2,700.10
1,NVIDIA H200,NVRTC 13.0,i8,96,512,1,8,sm80_general-64x64x64-planes2-repack,12.00
1,,hipRTC (libhiprtc.so.7),bf16,96,512,1,8,cdna_tiled-64x64x128,20.00
1,"'=odd, ""name""",,f32,96,512,1,8,cpu_blocked-64x64x256,0.00
1,NVIDIA H200,NVRTC 13.0,bf16-int3,96,512,1,8,sm90_skinny-16x64x512-swap,3.00
)",
                                               "t");
  ASSERT_EQ(table.rows.size(), 7);
  EXPECT_EQ(table.rows[5].device, "=odd, \"name\"");
  EXPECT_EQ(TuningTable::parse(table.to_csv(), "t").rows, table.rows);

  const auto rows_for = [&](const tools::ProblemForm& form) {
    std::vector<int> found;
    for (int i = 0; i < std::ssize(table.rows); ++i) {
      if (table.rows[i].covers(form.problem(4, 96, 512), target("h200"))) found.push_back(i);
    }
    return found;
  };
  EXPECT_EQ(rows_for({.dtype = "e4m3"}), std::vector{0});
  EXPECT_EQ(rows_for({.dtype = "e5m2", .scales = "token"}), std::vector{0});
  EXPECT_EQ(rows_for({.dtype = "e4m3", .scales = "block"}), std::vector{1});
  EXPECT_EQ(rows_for({.dtype = "f16"}), std::vector{2});
  EXPECT_EQ(rows_for({.dtype = "bf16", .fast_accum = true}), std::vector{2});  // which means nothing for BF16
  EXPECT_EQ(rows_for({.dtype = "i8"}), std::vector{3});
  EXPECT_THAT(rows_for({.dtype = "e4m3", .fast_accum = true}), testing::IsEmpty());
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
